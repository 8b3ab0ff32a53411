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

/**
 * On the JobManager, where both can reach it: keeps the latest letter of the leader and of the submitting program, and
 * answers each with the other's. {@code runners/flink/src/relay_message.rs} describes them.
 */
final class PostOffice implements OperatorCoordinator, CoordinationRequestHandler {
    private static final int HEAD = 18;
    private static final int WANTS_CHECKPOINT = 1;

    private final byte[][] latest = {new byte[HEAD], new byte[HEAD]};
    private final Context context;
    private CompletableFuture<?> checkpoint = CompletableFuture.completedFuture(null);

    PostOffice(Context context) {
        this.context = context;
    }

    record Opening(OperatorID getOperatorId) implements Provider {
        @Override
        public OperatorCoordinator create(Context context) {
            return new PostOffice(context);
        }
    }

    synchronized byte[] exchange(byte[] letter) {
        latest[letter[0]] = letter;
        byte[] other = latest[1 - letter[0]];
        boolean isKnown = Arrays.equals(letter, 2, 10, other, 2, 10);
        return isKnown ? Arrays.copyOf(other, HEAD) : other;
    }

    @Override
    public CompletableFuture<CoordinationResponse> handleCoordinationRequest(CoordinationRequest request) {
        byte[] letter = ((Letter) request).bytes;
        CheckpointCoordinator checkpoints = context.getCheckpointCoordinator();
        if ((letter[1] & WANTS_CHECKPOINT) != 0 && checkpoint.isDone() && checkpoints != null) {
            checkpoint = checkpoints.triggerCheckpoint(false);
        }
        return CompletableFuture.completedFuture(Letter.answer(exchange(letter)));
    }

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
