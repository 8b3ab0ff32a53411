package panewise.flink;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertInstanceOf;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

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
import panewise.cluster.JobJar;
import panewise.cluster.ProgramException;

/** Tests of the host's classes that need no running Flink. */
class HostTest {
    @Test
    void eachKeyGroupIsRoutedToTheInstanceThatOwnsIt() {
        RecordRouter router = new RecordRouter();
        for (int instances = 1; instances <= RecordRouter.KEY_GROUPS; instances++) {
            for (int group = 0; group < RecordRouter.KEY_GROUPS; group++) {
                Integer key = router.getKey(new byte[] {(byte) group});
                assertEquals(group * instances / RecordRouter.KEY_GROUPS, router.partition(key, instances));
            }
        }
    }

    @Test
    void aStageLayoutKeepsEmptyFieldsAndListsEachReceiverOnce() {
        String fields = String.join("\0", "read", "a, b", "1", "false", "1 1", "sum", "", "3", "true", "", "");
        StageLayout read = new StageLayout(0, "read", "a, b", 1, false, List.of(1));
        StageLayout sum = new StageLayout(1, "sum", "", 3, true, List.of());
        assertEquals(List.of(read, sum),
                StageLayout.parse(JobJar.splitZeroTerminated(fields.getBytes(StandardCharsets.UTF_8))));
    }

    @Test
    void theRelayRepeatsAChunkUntilItIsAcknowledged() {
        int headerBytes = 18;
        int lastByteOfChunkId = 9;
        byte[] fromLeader = new byte[headerBytes + 12];
        fromLeader[lastByteOfChunkId] = 7;
        byte[] fromClient = new byte[headerBytes];
        // The first byte says that the message is the client's.
        fromClient[0] = 1;

        Relay relay = new Relay(null);
        relay.exchange(fromLeader);
        assertArrayEquals(fromLeader, relay.exchange(fromClient));
        // The client acknowledges the chunk, and from then on gets only the header.
        fromClient[lastByteOfChunkId] = 7;
        assertArrayEquals(Arrays.copyOf(fromLeader, headerBytes), relay.exchange(fromClient));
        assertArrayEquals(fromClient, relay.exchange(fromLeader));
    }

    @Test
    void aSavepointIsUsedOnceAndThenTheLatestCheckpoint(@TempDir Path root) throws Exception {
        List<String> roots = List.of(root.resolve("all").toString());
        String lineage = "from-1";
        String saved = root.resolve("saved").toString();
        assertEquals(Optional.empty(), SnapshotFinder.findSnapshotToRestore(roots, lineage, saved));
        writeSnapshot(root.resolve("saved/savepoint-a"), 1);
        writeSnapshot(root.resolve("all/jobs/j/chk-9"), 2);
        assertTrue(SnapshotFinder.findSnapshotToRestore(roots, lineage, saved).orElseThrow().endsWith("savepoint-a"));
        assertTrue(SnapshotFinder.findSnapshotToRestore(roots, lineage, null).orElseThrow().endsWith("chk-9"));
        writeSnapshot(root.resolve("all/from-1/k/chk-2"), 3);
        Files.createDirectories(root.resolve("all/from-1/k/chk-3"));
        assertTrue(SnapshotFinder.findSnapshotToRestore(roots, lineage, saved).orElseThrow().endsWith("chk-2"));
        SnapshotFinder.markFinished(roots, lineage);
        assertThrows(Failure.class, () -> SnapshotFinder.findSnapshotToRestore(roots, lineage, saved));
    }

    /** Creates an empty snapshot that was last modified this many seconds after the epoch. */
    private static void writeSnapshot(Path folder, int second) throws Exception {
        Path file = Files.createFile(Files.createDirectories(folder).resolve("_metadata"));
        Files.setLastModifiedTime(file, FileTime.fromMillis(second * 1000L));
    }

    @Test
    void onlyARecoverableErrorLetsFlinkRestartTheJob() {
        for (ProgramException.Kind kind : ProgramException.Kind.values()) {
            Throwable failure = Failure.from(new ProgramException(kind, "why"));
            if (kind != ProgramException.Kind.RECOVERABLE) {
                failure = assertInstanceOf(SuppressRestartsException.class, failure).getCause();
            }
            assertTrue(failure.toString().startsWith("panewise.flink.Failure: why"), failure.toString());
        }
    }

    @Test
    void aJarWithoutAProgramIsReportedWithHelp() {
        Throwable failure = assertThrows(SuppressRestartsException.class, () -> Main.main(new String[0])).getCause();
        assertEquals("this jar holds no program\n  help: write a job's jar with --runner flink --flink-jar FILE",
                failure.getMessage());
    }
}
