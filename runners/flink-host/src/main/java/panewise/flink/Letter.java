package panewise.flink;

import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.ByteBuffer;
import java.util.List;
import org.apache.flink.api.common.typeutils.base.array.BytePrimitiveArraySerializer;
import org.apache.flink.runtime.operators.coordination.CoordinationRequest;
import org.apache.flink.runtime.operators.coordination.CoordinationResponse;
import org.apache.flink.streaming.api.operators.collect.CollectCoordinationResponse;

/** Bytes for the {@link PostOffice}. {@code runners/flink/src/rest.rs} writes this class's serial form. */
final class Letter implements CoordinationRequest {
    private static final long serialVersionUID = 1;

    final byte[] bytes;

    Letter(byte[] bytes) {
        this.bytes = bytes;
    }

    /** Flink reads an answer without the job's classes, so it must be one of its own. */
    static CoordinationResponse answer(byte[] bytes) {
        byte[] sized = ByteBuffer.allocate(Integer.BYTES + bytes.length).putInt(bytes.length).put(bytes).array();
        return new CollectCoordinationResponse("", 0, List.of(sized));
    }

    static byte[] open(CoordinationResponse answer) {
        try {
            return ((CollectCoordinationResponse) answer).getResults(BytePrimitiveArraySerializer.INSTANCE).get(0);
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }
}
