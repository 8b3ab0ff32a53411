package panewise.flink;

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
import org.apache.flink.util.FileUtils;

/** What the submitting program has added to the jar. None of it enters the job's graph or configuration unasked. */
final class Bundle {
    private static Path folder;
    private static int users;

    private Bundle() {
    }

    /** Splits texts that each end in a NUL. */
    static List<String> texts(byte[] bytes) {
        String[] texts = new String(bytes, StandardCharsets.UTF_8).split("\0", -1);
        return Arrays.asList(texts).subList(0, texts.length - 1);
    }

    static List<String> list(String name) {
        try (InputStream stream = open(name)) {
            return texts(stream.readAllBytes());
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }

    static Map<String, String> map(String name) {
        List<String> texts = list(name);
        Map<String, String> map = new LinkedHashMap<>();
        for (int index = 0; index < texts.size(); index += 2) {
            map.put(texts.get(index), texts.get(index + 1));
        }
        return map;
    }

    /** A private folder with the files {@code program} and {@code brief}. It lasts until the last {@link #release}. */
    static synchronized Path unpack(Path temporary) throws IOException {
        if (users == 0) {
            folder = Files.createTempDirectory(temporary, "panewise");
            for (String name : List.of("program", "manifest")) {
                try (InputStream stream = open(name)) {
                    Files.copy(stream, folder.resolve(name));
                } catch (IOException error) {
                    FileUtils.deleteDirectoryQuietly(folder.toFile());
                    throw error;
                }
                Files.setPosixFilePermissions(folder.resolve(name), PosixFilePermissions.fromString("r-x------"));
            }
        }
        users++;
        return folder;
    }

    static synchronized void release() {
        if (--users == 0) {
            FileUtils.deleteDirectoryQuietly(folder.toFile());
        }
    }

    private static InputStream open(String name) {
        InputStream stream = Bundle.class.getResourceAsStream("/panewise/" + name);
        if (stream == null) {
            throw Failure.fatal("this jar holds no program\n  help: write one with --runner flink --flink-jar FILE");
        }
        return stream;
    }
}
