package panewise.flink;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.EOFException;
import java.nio.channels.Pipe;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.attribute.FileTime;
import java.util.Arrays;
import java.util.List;
import java.util.Optional;
import org.apache.flink.runtime.execution.SuppressRestartsException;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

class HostTest {
    @Test
    void eachGroupGoesToTheInstanceThatThePlannerMeans() {
        for (int instances = 1; instances <= Routes.GROUPS; instances++) {
            for (int group = 0; group < Routes.GROUPS; group++) {
                Integer key = new Routes().getKey(new byte[] {(byte) group});
                assertEquals(group * instances / Routes.GROUPS, new Routes().partition(key, instances));
            }
        }
    }

    @Test
    void aFrameComesBackAndAnEndIsNoticed() throws Exception {
        Pipe pipe = Pipe.open();
        new Frame(Frame.Tag.PUT, -1, 1L << 40, new byte[] {1, 2}).write(pipe.sink());
        pipe.sink().close();
        Frame frame = Frame.read(pipe.source());
        assertEquals(List.of(Frame.Tag.PUT, -1, 1L << 40), List.of(frame.tag(), frame.a(), frame.b()));
        assertArrayEquals(new byte[] {1, 2}, frame.payload());
        assertThrows(EOFException.class, () -> Frame.read(pipe.source()));
    }

    @Test
    void aLayoutKeepsEmptyTextsAndNamesEachExitOnce() {
        String texts = String.join("\0", "read", "a, b", "1", "false", "1 1", "sum", "", "3", "true", "", "");
        Layout first = new Layout(0, "read", "a, b", 1, false, List.of(1));
        assertEquals(List.of(first, new Layout(1, "sum", "", 3, true, List.of())),
                Layout.parse(Bundle.texts(texts.getBytes(StandardCharsets.UTF_8))));
    }

    @Test
    void aParcelIsHandedOutUntilItIsAcknowledged() {
        PostOffice office = new PostOffice(null);
        byte[] parcel = new byte[30];
        byte[] reader = new byte[18];
        parcel[9] = 7;
        reader[0] = 1;
        office.exchange(parcel);
        assertArrayEquals(parcel, office.exchange(reader));
        reader[9] = 7;
        assertArrayEquals(Arrays.copyOf(parcel, 18), office.exchange(reader));
        assertArrayEquals(reader, office.exchange(parcel));
    }

    @Test
    void aSavepointIsUsedOnceAndThenTheLatestCheckpoint(@TempDir Path root) throws Exception {
        List<String> all = List.of(root.resolve("all").toString());
        String lineage = "from-1";
        String saved = root.resolve("saved").toString();
        assertEquals(Optional.empty(), Snapshots.choose(all, lineage, saved));
        metadata(root.resolve("saved/savepoint-a"), 1);
        metadata(root.resolve("all/jobs/j/chk-9"), 2);
        assertTrue(Snapshots.choose(all, lineage, saved).orElseThrow().endsWith("savepoint-a"));
        assertTrue(Snapshots.choose(all, lineage, null).orElseThrow().endsWith("chk-9"));
        metadata(root.resolve("all/from-1/k/chk-2"), 3);
        Files.createDirectories(root.resolve("all/from-1/k/chk-3"));
        assertTrue(Snapshots.choose(all, lineage, saved).orElseThrow().endsWith("chk-2"));
        Snapshots.markFinished(all, lineage);
        assertThrows(Failure.class, () -> Snapshots.choose(all, lineage, saved));
    }

    private static void metadata(Path folder, int second) throws Exception {
        Path file = Files.createFile(Files.createDirectories(folder).resolve("_metadata"));
        Files.setLastModifiedTime(file, FileTime.fromMillis(second * 1000L));
    }

    @Test
    void aProgramThatEndsAtOnceIsReportedWithItsLastWords() {
        ProcessBuilder program = new ProcessBuilder("sh", "-c", "echo no such library >&2; exit 127");
        String text = assertThrows(SuppressRestartsException.class, () -> new Child().start(program))
                .getCause().getMessage();
        assertTrue(text.contains("cannot run on the") && text.contains("127, and said:\nno such library"), text);
    }
}
