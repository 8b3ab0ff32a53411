package panewise.flink;

import java.io.IOException;
import java.util.ArrayList;
import java.util.Comparator;
import java.util.List;
import java.util.Optional;
import org.apache.flink.core.fs.FileStatus;
import org.apache.flink.core.fs.FileSystem;
import org.apache.flink.core.fs.Path;

/**
 * Finds the <em>snapshot</em> (a checkpoint or a savepoint) that a job starts from.
 *
 * <p>A <em>root</em> is a directory under which earlier runs of the same command have left
 * snapshots. A <em>lineage</em> is the subdirectory of a root for the runs that descend from the
 * same {@code --from-savepoint}, or from none.
 */
final class SnapshotFinder {
    /** The levels of directories below a root: all runs, a lineage, a Flink job and a snapshot. */
    private static final int MAX_DEPTH = 4;
    /** The file that Flink writes into each complete snapshot. */
    private static final String METADATA_FILE = "_metadata";
    /** Flink's directory for the files that incremental checkpoints share. It holds no snapshot. */
    private static final String SHARED_STATE_DIRECTORY = "shared";
    /**
     * The file that records that a job has finished. Flink removes a finished job's checkpoints, so
     * without this file a checkpoint of an earlier run would be the latest.
     */
    private static final String FINISHED_FILE = "_finished";

    private SnapshotFinder() {
    }

    /**
     * Returns the directory of the snapshot to restore, if there is one. That is {@code savepoint}
     * if it is not null and its lineage has no snapshot yet, and otherwise the latest snapshot
     * under the roots. Fails if the job has finished.
     */
    static Optional<String> findSnapshotToRestore(List<String> roots, String lineage, String savepoint)
            throws IOException {
        List<String> lineageDirectories = roots.stream().map(root -> root + "/" + lineage).toList();
        boolean isSavepointUnused = savepoint != null && findLatestMarker(lineageDirectories).isEmpty();
        Optional<Path> latest = findLatestMarker(isSavepointUnused ? List.of(savepoint) : roots);
        if (latest.isPresent() && latest.get().getName().equals(FINISHED_FILE)) {
            // The submitting program recognizes this error by the kind in its last line.
            throw new Failure("the job has finished already"
                    + "\n  help: to run it again, give it a new --checkpoint-dir"
                    + "\n  kind: Refused(\"already_finished\")");
        }
        return latest.map(metadata -> metadata.getParent().toString());
    }

    /** Records under the first root that the job has finished. Does nothing if there is no root. */
    static void markFinished(List<String> roots, String lineage) throws IOException {
        if (!roots.isEmpty()) {
            Path file = new Path(roots.get(0) + "/" + lineage, FINISHED_FILE);
            file.getFileSystem().create(file, FileSystem.WriteMode.OVERWRITE).close();
        }
    }

    /**
     * Returns the newest marker, which is a metadata file or a finished file, under these paths.
     */
    private static Optional<Path> findLatestMarker(List<String> locations) throws IOException {
        List<FileStatus> markers = new ArrayList<>();
        for (String location : locations) {
            Path path = new Path(location);
            FileSystem fileSystem = path.getFileSystem();
            if (fileSystem.exists(path)) {
                collectMarkers(fileSystem, fileSystem.getFileStatus(path), 0, markers);
            }
        }
        return markers.stream().max(Comparator.comparingLong(FileStatus::getModificationTime)).map(FileStatus::getPath);
    }

    /**
     * Adds the markers at or under {@code entry}, which is {@code depth} levels below the start.
     */
    private static void collectMarkers(FileSystem fileSystem, FileStatus entry, int depth, List<FileStatus> markers)
            throws IOException {
        String name = entry.getPath().getName();
        if (name.equals(METADATA_FILE) || name.equals(FINISHED_FILE)) {
            markers.add(entry);
            return;
        }
        // The user's own directory may happen to have the name of Flink's.
        boolean isSharedState = depth > 0 && name.equals(SHARED_STATE_DIRECTORY);
        if (!entry.isDir() || depth > MAX_DEPTH || isSharedState) {
            return;
        }
        FileStatus[] children = fileSystem.listStatus(entry.getPath());
        if (children == null) {
            return;
        }
        for (FileStatus child : children) {
            collectMarkers(fileSystem, child, depth + 1, markers);
        }
    }
}
