package panewise.flink;

import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.ByteBuffer;
import java.util.List;
import org.apache.flink.api.common.typeutils.base.array.BytePrimitiveArraySerializer;
import org.apache.flink.runtime.operators.coordination.CoordinationRequest;
import org.apache.flink.runtime.operators.coordination.CoordinationResponse;
import org.apache.flink.streaming.api.operators.collect.CollectCoordinationResponse;

/**
 * A message for the {@link Relay}, from the job's leader (the process that commits the sinks) or
 * from the submitting program.
 *
 * <p>{@code runners/flink/src/rest.rs} writes the Java serialization of this class by hand, so it
 * must change with this class's name, fields or {@code serialVersionUID}.
 */
final class RelayMessage implements CoordinationRequest {
    private static final long serialVersionUID = 1;

    /** The encoded message, as {@code runners/flink/src/relay_message.rs} describes it. */
    final byte[] bytes;

    RelayMessage(byte[] bytes) {
        this.bytes = bytes;
    }

    /**
     * Wraps an encoded message as the relay's response. Flink deserializes a response without the
     * job's classes, so the response must be of one of Flink's own classes.
     */
    static CoordinationResponse toResponse(byte[] bytes) {
        ByteBuffer withLength = ByteBuffer.allocate(Integer.BYTES + bytes.length);
        withLength.putInt(bytes.length).put(bytes);
        return new CollectCoordinationResponse("", 0, List.of(withLength.array()));
    }

    /** Returns the encoded message that {@link #toResponse} has wrapped. */
    static byte[] fromResponse(CoordinationResponse response) {
        try {
            return ((CollectCoordinationResponse) response).getResults(BytePrimitiveArraySerializer.INSTANCE).get(0);
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }
}
