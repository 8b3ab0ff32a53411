package panewise.cluster;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import org.junit.jupiter.api.Test;

/** Tests of how a {@link ChildProcess} starts. */
class ChildProcessTest {
    @Test
    void aProgramThatEndsAtOnceIsReportedWithItsStandardError() {
        ProcessBuilder program = new ProcessBuilder("sh", "-c", "echo no such library >&2; exit 127");
        ProgramException error = assertThrows(ProgramException.class, () -> new ChildProcess().start(program));
        assertEquals(ProgramException.Kind.CANNOT_RUN, error.kind());
        String text = error.getMessage();
        assertTrue(text.contains("cannot run on the") && text.contains("127, and said:\nno such library"), text);
    }
}
