package panewise.flink;

import java.io.IOException;
import java.util.ArrayList;
import java.util.Comparator;
import java.util.List;
import java.util.Optional;
import org.apache.flink.core.fs.FileStatus;
import org.apache.flink.core.fs.FileSystem;
import org.apache.flink.core.fs.Path;

/** Finds the checkpoint or savepoint that a job starts from. */
final class Snapshots {
    /** From the folder of all runs: a lineage, a job, a checkpoint. */
    private static final int DEPTH = 3;

    private Snapshots() {
    }

    /**
     * The latest under the {@code roots}, unless a savepoint is named and has not been used. The runs that have used it
     * keep theirs in each root's folder {@code lineage}.
     */
    static Optional<String> choose(List<String> roots, String lineage, String savepoint) throws IOException {
        boolean isUnused = savepoint != null && latest(roots.stream().map(root -> root + "/" + lineage).toList()).isEmpty();
        return latest(isUnused ? List.of(savepoint) : roots);
    }

    private static Optional<String> latest(List<String> places) throws IOException {
        List<FileStatus> found = new ArrayList<>();
        for (String place : places) {
            Path path = new Path(place);
            if (path.getFileSystem().exists(path)) {
                search(path.getFileSystem(), path.getFileSystem().getFileStatus(path), DEPTH, found);
            }
        }
        return found.stream().max(Comparator.comparingLong(FileStatus::getModificationTime))
                .map(metadata -> metadata.getPath().getParent().toString());
    }

    private static void search(FileSystem files, FileStatus at, int depth, List<FileStatus> found) throws IOException {
        String name = at.getPath().getName();
        if (name.equals("_metadata")) {
            found.add(at);
        } else if (at.isDir() && depth >= 0 && (depth == DEPTH || !name.equals("shared"))) {
            FileStatus[] inner = files.listStatus(at.getPath());
            for (FileStatus each : inner == null ? new FileStatus[0] : inner) {
                search(files, each, depth - 1, found);
            }
        }
    }
}
