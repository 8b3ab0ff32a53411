package panewise.cluster;

import java.io.EOFException;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.channels.GatheringByteChannel;
import java.nio.channels.ReadableByteChannel;
import java.nio.charset.StandardCharsets;

/**
 * One message to or from a {@link ChildProcess}. {@code runners/cluster/src/frame.rs} defines the
 * protocol.
 *
 * <pre>
 * frame = tag (1 byte), int (4 bytes), long (8 bytes), length (4 bytes), payload
 * </pre>
 *
 * <p>The tag says what the two numbers and the payload mean. The methods of this class name those
 * meanings.
 *
 * <p>The <em>engine</em> is the cluster system that owns this JVM. A child is the <em>planner</em>,
 * which describes the job's stages, a <em>worker</em>, which runs one instance of a stage, or the
 * <em>leader</em>, which starts the workers and commits the sinks. A <em>state log</em> is the
 * numbered entries in which the engine stores the keyed state of one key group.
 */
public record Frame(Tag tag, int intField, long longField, byte[] payload) {
    /** The payload of a frame that has none. */
    public static final byte[] EMPTY = {};
    /** The number that stands for the leader, as a role or a destination. A stage has its index. */
    public static final int LEADER = -1;
    /** The number that stands for the planner, as a role. */
    public static final int PLANNER = -2;
    private static final int HEADER_BYTES = 17;

    /** The kind of a frame. A tag's ordinal is its byte in the protocol, so the order is fixed. */
    public enum Tag {
        /** To the child: its role, and the job's layout (the parallelism of each stage). */
        OPEN,
        /** To the leader: its state in the checkpoint that the engine has restored. */
        RESTORE,
        /** In either direction: a record that the engine carries between two children. */
        RECORD,
        /** To the child: an aligned checkpoint barrier. */
        BARRIER,
        /** To the child: there is no more input. */
        END,
        /** To the child: a checkpoint is complete. */
        STORED,
        /** To a worker: the engine has its snapshot, so the worker may go on. */
        RESUME,
        /** To a worker: one entry in answer to {@link #FETCH}, or the end of those entries. */
        ENTRY,
        /** To the leader: the answer to {@link #RELAY}. */
        RELAY_ANSWER,
        /** From the child: the answer to a request. */
        DONE,
        /** From a worker: an entry to add to the state log of a key group. */
        PUT,
        /** From a worker: the number below which a key group's entries are to be removed. */
        TRIM,
        /** From a worker: a request for all the entries of a key group. */
        FETCH,
        /** From a worker: its watermark, which only the engine's monitoring uses. */
        WATERMARK,
        /** From a worker: the name and value of a metric, for the engine's monitoring. */
        GAUGE,
        /** From the leader: a message for the submitting program, which the engine relays. */
        RELAY,
        /** From the leader: the job's input is to end. */
        FINISH,
        /** From the child: the message of an error. */
        FAIL
    }

    /** Returns a frame that has only a payload. */
    public static Frame of(Tag tag, byte[] payload) {
        return new Frame(tag, 0, 0, payload);
    }

    /** Returns the frame for one entry of a key group's state log. */
    public static Frame entry(long entryNumber, byte[] entry) {
        return new Frame(Tag.ENTRY, 1, entryNumber, entry);
    }

    /** Returns the frame that follows the last entry of a key group's state log. */
    public static Frame endOfEntries() {
        return new Frame(Tag.ENTRY, 0, 0, EMPTY);
    }

    /** Returns the payload of a barrier, which is one byte that says whether it is a savepoint. */
    public static byte[] barrierPayload(boolean isSavepoint) {
        return new byte[] {(byte) (isSavepoint ? 1 : 0)};
    }

    /** Returns the number of a request, which the request's DONE frame repeats. */
    public int request() {
        return intField;
    }

    /** Returns the destination of a child's RECORD: the index of a stage, or {@link #LEADER}. */
    public int destination() {
        return intField;
    }

    /** Returns the key group of a PUT, TRIM or FETCH frame. */
    public int keyGroup() {
        return intField;
    }

    /** Returns whether a restart would not fix the error of a FAIL frame. */
    public boolean isFatal() {
        return intField == 1;
    }

    /** Returns the entry number of a PUT or TRIM frame. */
    public long entryNumber() {
        return longField;
    }

    /** Returns the time of a WATERMARK frame. */
    public long watermarkMillis() {
        return longField;
    }

    /** Returns the value of a GAUGE frame. */
    public long gaugeValue() {
        return longField;
    }

    /** Returns the payload as text: the name in a GAUGE frame, or the message in a FAIL frame. */
    public String text() {
        return new String(payload, StandardCharsets.UTF_8);
    }

    /** Writes the whole frame. */
    void write(GatheringByteChannel channel) throws IOException {
        ByteBuffer header = ByteBuffer.allocate(HEADER_BYTES);
        header.put((byte) tag.ordinal()).putInt(intField).putLong(longField).putInt(payload.length);
        header.flip();
        ByteBuffer body = ByteBuffer.wrap(payload);
        ByteBuffer[] buffers = {header, body};
        while (header.hasRemaining() || body.hasRemaining()) {
            channel.write(buffers);
        }
    }

    /** Reads one frame. Throws {@link EOFException} if the channel ends first. */
    static Frame read(ReadableByteChannel channel) throws IOException {
        ByteBuffer header = readFully(channel, HEADER_BYTES);
        Tag tag = Tag.values()[header.get()];
        int intField = header.getInt();
        long longField = header.getLong();
        int length = header.getInt();
        return new Frame(tag, intField, longField, readFully(channel, length).array());
    }

    private static ByteBuffer readFully(ReadableByteChannel channel, int length) throws IOException {
        ByteBuffer bytes = ByteBuffer.allocate(length);
        while (bytes.hasRemaining()) {
            if (channel.read(bytes) < 0) {
                throw new EOFException();
            }
        }
        return bytes.flip();
    }
}
