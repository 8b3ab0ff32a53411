package panewise.flink;

import java.util.Arrays;
import java.util.concurrent.CompletableFuture;
import org.apache.flink.runtime.checkpoint.CheckpointCoordinator;
import org.apache.flink.runtime.jobgraph.OperatorID;
import org.apache.flink.runtime.operators.coordination.CoordinationRequest;
import org.apache.flink.runtime.operators.coordination.CoordinationRequestHandler;
import org.apache.flink.runtime.operators.coordination.CoordinationResponse;
import org.apache.flink.runtime.operators.coordination.OperatorCoordinator;
import org.apache.flink.runtime.operators.coordination.OperatorEvent;
import panewise.cluster.Frame;

/**
 * The go-between for the job's <em>leader</em>, which is the process that commits the sinks, and
 * the <em>client</em>, which is the submitting program. Neither can connect to the other, but both
 * can reach this operator coordinator on the JobManager.
 *
 * <p>The relay keeps the latest message of each side, and answers each message with the other
 * side's latest. The leader's messages carry <em>chunks</em> of a byte stream with the job's
 * metrics, notices and results, which the client acknowledges by id.
 * {@code runners/flink/src/relay_message.rs} describes the messages.
 */
final class Relay implements OperatorCoordinator, CoordinationRequestHandler {
    // These are the positions of the fields in a message.
    private static final int IS_FROM_CLIENT_OFFSET = 0;
    private static final int FLAGS_OFFSET = 1;
    private static final int CHUNK_ID_START = 2;
    private static final int CHUNK_ID_END = 10;
    /** The length of a message without its chunk. */
    private static final int HEADER_BYTES = 18;
    /** The flag with which the leader asks for a checkpoint now. */
    private static final int WANTS_CHECKPOINT = 1;

    private final Context context;
    /** The leader's latest message, which is all zeros until the first arrives. */
    private byte[] leaderMessage = new byte[HEADER_BYTES];
    /** The client's latest message, which is all zeros until the first arrives. */
    private byte[] clientMessage = new byte[HEADER_BYTES];
    /** The last checkpoint that the relay has triggered. */
    private CompletableFuture<?> lastCheckpoint = CompletableFuture.completedFuture(null);

    Relay(Context context) {
        this.context = context;
    }

    /**
     * The provider that creates the relay. The accessor of the record's component implements
     * {@code getOperatorId()}.
     */
    record RelayProvider(OperatorID getOperatorId) implements Provider {
        @Override
        public OperatorCoordinator create(Context context) {
            return new Relay(context);
        }
    }

    /**
     * Stores a message, and returns the other side's latest. The answer leaves out a chunk that the
     * message acknowledges.
     */
    synchronized byte[] exchange(byte[] message) {
        byte[] answer;
        if (message[IS_FROM_CLIENT_OFFSET] == 1) {
            clientMessage = message;
            answer = leaderMessage;
        } else {
            leaderMessage = message;
            answer = clientMessage;
        }
        boolean isAcknowledged =
                Arrays.equals(message, CHUNK_ID_START, CHUNK_ID_END, answer, CHUNK_ID_START, CHUNK_ID_END);
        return isAcknowledged ? Arrays.copyOf(answer, HEADER_BYTES) : answer;
    }

    /** Answers a message, after triggering a checkpoint if the message asks for one. */
    @Override
    public CompletableFuture<CoordinationResponse> handleCoordinationRequest(CoordinationRequest request) {
        byte[] message = ((RelayMessage) request).bytes;
        CheckpointCoordinator checkpoints = context.getCheckpointCoordinator();
        boolean wantsCheckpoint = (message[FLAGS_OFFSET] & WANTS_CHECKPOINT) != 0;
        if (wantsCheckpoint && lastCheckpoint.isDone() && checkpoints != null) {
            lastCheckpoint = checkpoints.triggerCheckpoint(false);
        }
        return CompletableFuture.completedFuture(RelayMessage.toResponse(exchange(message)));
    }

    /** Stores nothing, because both sides keep repeating their messages. */
    @Override
    public void checkpointCoordinator(long id, CompletableFuture<byte[]> state) {
        state.complete(Frame.EMPTY);
    }

    @Override
    public void start() {
    }

    @Override
    public void close() {
    }

    @Override
    public void handleEventFromOperator(int subtask, int attempt, OperatorEvent event) {
    }

    @Override
    public void notifyCheckpointComplete(long id) {
    }

    @Override
    public void resetToCheckpoint(long id, byte[] state) {
    }

    @Override
    public void subtaskReset(int subtask, long id) {
    }

    @Override
    public void executionAttemptFailed(int subtask, int attempt, Throwable reason) {
    }

    @Override
    public void executionAttemptReady(int subtask, int attempt, SubtaskGateway gateway) {
    }
}
