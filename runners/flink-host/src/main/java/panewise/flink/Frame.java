package panewise.flink;

import java.io.EOFException;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.channels.GatheringByteChannel;
import java.nio.channels.ReadableByteChannel;
import java.nio.charset.StandardCharsets;

/** One message to or from a child. {@code runners/cluster/src/frame.rs} says what each carries. */
record Frame(Tag tag, int a, long b, byte[] payload) {
    static final byte[] EMPTY = {};
    private static final int HEAD = 17;

    enum Tag {
        OPEN, RESTORE, DATA, BARRIER, END, COMPLETE, GO, ENTRY, ANSWER,
        DONE, PUT, TRIM, FETCH, WATERMARK, GAUGE, CALL, FINISH, FAIL
    }

    String text() {
        return new String(payload, StandardCharsets.UTF_8);
    }

    void write(GatheringByteChannel channel) throws IOException {
        ByteBuffer head = ByteBuffer.allocate(HEAD).put((byte) tag.ordinal()).putInt(a).putLong(b);
        ByteBuffer[] parts = {head.putInt(payload.length).flip(), ByteBuffer.wrap(payload)};
        while (parts[0].hasRemaining() || parts[1].hasRemaining()) {
            channel.write(parts);
        }
    }

    static Frame read(ReadableByteChannel channel) throws IOException {
        ByteBuffer head = fill(channel, HEAD);
        return new Frame(Tag.values()[head.get()], head.getInt(), head.getLong(), fill(channel, head.getInt()).array());
    }

    private static ByteBuffer fill(ReadableByteChannel channel, int length) throws IOException {
        ByteBuffer bytes = ByteBuffer.allocate(length);
        while (bytes.hasRemaining()) {
            if (channel.read(bytes) < 0) {
                throw new EOFException();
            }
        }
        return bytes.flip();
    }
}
