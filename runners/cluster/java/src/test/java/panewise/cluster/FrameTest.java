package panewise.cluster;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;

import java.io.EOFException;
import java.nio.channels.Pipe;
import java.util.List;
import org.junit.jupiter.api.Test;

/** Tests of how a {@link Frame} is written and read. */
class FrameTest {
    @Test
    void aFrameSurvivesARoundTripAndTheEndOfInputThrows() throws Exception {
        Pipe pipe = Pipe.open();
        new Frame(Frame.Tag.PUT, -1, 1L << 40, new byte[] {1, 2}).write(pipe.sink());
        pipe.sink().close();
        Frame frame = Frame.read(pipe.source());
        assertEquals(List.of(Frame.Tag.PUT, -1, 1L << 40), List.of(frame.tag(), frame.intField(), frame.longField()));
        assertArrayEquals(new byte[] {1, 2}, frame.payload());
        assertThrows(EOFException.class, () -> Frame.read(pipe.source()));
    }
}
