package panewise.cluster;

import java.io.Closeable;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Comparator;
import java.util.stream.Stream;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** Releases resources, and only logs an I/O error, so that it cannot hide an earlier error. */
final class Cleanup {
    private static final Logger LOG = LoggerFactory.getLogger(Cleanup.class);

    private Cleanup() {
    }

    /** Closes a resource, unless the resource is null. */
    static void closeQuietly(Closeable resource) {
        try {
            if (resource != null) {
                resource.close();
            }
        } catch (IOException error) {
            LOG.debug("A resource could not be closed", error);
        }
    }

    /** Deletes a directory with all its contents. Does not follow symbolic links. */
    static void deleteDirectoryQuietly(Path directory) {
        try (Stream<Path> paths = Files.walk(directory)) {
            // In reverse order, each directory comes after its contents.
            for (Path path : paths.sorted(Comparator.reverseOrder()).toList()) {
                Files.deleteIfExists(path);
            }
        } catch (IOException | UncheckedIOException error) {
            LOG.debug("The directory {} could not be deleted", directory, error);
        }
    }
}
