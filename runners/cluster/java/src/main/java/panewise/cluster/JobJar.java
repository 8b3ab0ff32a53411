package panewise.cluster;

import java.io.IOException;
import java.io.InputStream;
import java.io.UncheckedIOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.attribute.PosixFilePermissions;
import java.util.Arrays;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;

/**
 * Reads the entries that the submitting program has added to the jar: the user's program, its
 * arguments and the job's settings. They travel in the jar because an engine's web interface shows
 * a job's graph and configuration, and the arguments may be secret.
 *
 * <p>{@code runners/cluster/src/jar.rs} and the engine's runner write them.
 */
public final class JobJar {
    /** The directory with the unpacked program, which all tasks of the job in this JVM share. */
    private static Path unpackedDirectory;
    /** The number of calls to {@link #unpack} that have not been released. */
    private static int referenceCount;

    private JobJar() {
    }

    /** Splits a sequence of strings that each end in a zero byte. */
    public static List<String> splitZeroTerminated(byte[] bytes) {
        String[] strings = new String(bytes, StandardCharsets.UTF_8).split("\0", -1);
        return Arrays.asList(strings).subList(0, strings.length - 1);
    }

    /** Reads an entry that holds a list of strings. */
    public static List<String> readList(String entry) throws ProgramException {
        try (InputStream stream = open(entry)) {
            return splitZeroTerminated(stream.readAllBytes());
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }

    /** Reads an entry in which keys and values alternate. The last value of a key wins. */
    public static Map<String, String> readMap(String entry) throws ProgramException {
        List<String> strings = readList(entry);
        Map<String, String> map = new LinkedHashMap<>();
        for (int index = 0; index < strings.size(); index += 2) {
            map.put(strings.get(index), strings.get(index + 1));
        }
        return map;
    }

    /**
     * Returns a private directory with the files {@code program} and {@code manifest}. The manifest
     * tells the program which of its jobs to run. The directory exists until each caller has called
     * {@link #release}.
     */
    static synchronized Path unpack(Path temporaryDirectory) throws IOException, ProgramException {
        if (referenceCount == 0) {
            unpackedDirectory = Files.createTempDirectory(temporaryDirectory, "panewise");
            for (String entry : List.of("program", "manifest")) {
                Path file = unpackedDirectory.resolve(entry);
                try (InputStream stream = open(entry)) {
                    Files.copy(stream, file);
                } catch (IOException error) {
                    Cleanup.deleteDirectoryQuietly(unpackedDirectory);
                    throw error;
                }
                Files.setPosixFilePermissions(file, PosixFilePermissions.fromString("r-x------"));
            }
        }
        referenceCount++;
        return unpackedDirectory;
    }

    /** Ends one use of the unpacked directory, and deletes the directory after the last use. */
    static synchronized void release() {
        referenceCount--;
        if (referenceCount == 0) {
            Cleanup.deleteDirectoryQuietly(unpackedDirectory);
        }
    }

    private static InputStream open(String entry) throws ProgramException {
        InputStream stream = JobJar.class.getResourceAsStream("/panewise/" + entry);
        if (stream == null) {
            throw new ProgramException(ProgramException.Kind.NO_PROGRAM, "this jar holds no program");
        }
        return stream;
    }
}
