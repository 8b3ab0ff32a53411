package panewise.flink;

import java.io.IOException;
import java.io.UncheckedIOException;
import java.util.List;
import org.apache.flink.api.common.state.ListState;
import org.apache.flink.api.common.state.ListStateDescriptor;
import org.apache.flink.runtime.checkpoint.CheckpointOptions;
import org.apache.flink.runtime.state.CheckpointStreamFactory;
import org.apache.flink.runtime.state.StateInitializationContext;
import org.apache.flink.streaming.api.operators.OperatorSnapshotFutures;
import org.apache.flink.streaming.api.operators.StreamOperatorParameters;
import org.apache.flink.util.SerializedValue;
import panewise.cluster.Frame;
import panewise.cluster.JobJar;
import panewise.cluster.ProgramException;

/**
 * The operator after all stages, which has one instance. Its child is the job's <em>leader</em>,
 * which starts the workers, builds the manifest of each checkpoint and commits the sinks.
 *
 * <p>The <em>workers</em> are the processes that run the stages. A <em>manifest</em> describes one
 * checkpoint, and holds all state except keyed state.
 */
final class LeaderOperator extends ChildProcessOperator {
    /**
     * The operator's uid, under which savepoints store its state and by which the submitting
     * program finds the {@link Relay}.
     */
    static final String UID = "panewise";

    /** The parallelism of the job's stages as JSON, which only the child reads. */
    private final byte[] jobLayout;
    /** The leader's state, as a list of at most one item. */
    private ListState<byte[]> manifest;
    /** The id of the checkpoint that Flink has restored, or 0 if there is none. */
    private long restoredCheckpoint;
    private LeaderChannel channel;

    LeaderOperator(StreamOperatorParameters<byte[]> parameters, byte[] jobLayout) {
        super(parameters);
        this.jobLayout = jobLayout;
    }

    @Override
    public void initializeState(StateInitializationContext context) throws Exception {
        manifest = context.getOperatorStateStore()
                .getListState(new ListStateDescriptor<>("manifest", RecordRouter.BYTES));
        restoredCheckpoint = context.getRestoredCheckpointId().orElse(0);
    }

    /** Starts and restores the leader, which sends the workers their first commands meanwhile. */
    @Override
    public void open() throws Exception {
        channel = LeaderChannel.forAttempt(getMetricGroup());
        startChild(Frame.LEADER, jobLayout);
        byte[] restoredManifest = Frame.EMPTY;
        for (byte[] item : manifest.get()) {
            restoredManifest = item;
        }
        request(Frame.Tag.RESTORE, restoredCheckpoint, restoredManifest);
        channel.started.complete(null);
    }

    @Override
    boolean handleInReaderThread(Frame frame) {
        switch (frame.tag()) {
            case RECORD -> channel.sendCommand(frame);
            case FINISH -> channel.finishing.complete(null);
            case RELAY -> sendToRelay(new RelayMessage(frame.payload()));
            default -> {
                return false;
            }
        }
        return true;
    }

    /** Sends the leader's message to the {@link Relay}, and later gives the leader the answer. */
    private void sendToRelay(RelayMessage message) {
        try {
            environment.getOperatorCoordinatorEventGateway()
                    .sendRequestToCoordinator(getOperatorID(), new SerializedValue<>(message))
                    .whenCompleteAsync((response, error) -> {
                        // An empty answer tells the leader to try again.
                        byte[] answer = error == null ? RelayMessage.fromResponse(response) : Frame.EMPTY;
                        child.writeControl(Frame.of(Frame.Tag.RELAY_ANSWER, answer));
                    });
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }

    /** Fails, because the reader thread handles every kind of frame that a leader may send. */
    @Override
    void handleInTaskThread(Frame frame) {
        throw new IllegalStateException("the leader has sent the unexpected frame " + frame.tag());
    }

    /** Gives the leader the barrier, and stores the manifest with which the leader answers. */
    @Override
    public OperatorSnapshotFutures snapshotState(long checkpoint, long time, CheckpointOptions options,
            CheckpointStreamFactory streams) throws Exception {
        if (!isStopped) {
            boolean isSavepoint = options.getCheckpointType().isSavepoint();
            byte[] newManifest = request(Frame.Tag.BARRIER, checkpoint, Frame.barrierPayload(isSavepoint));
            manifest.update(List.of(newManifest));
        }
        if (isStopSavepoint(options)) {
            isStopped = true;
        }
        return super.snapshotState(checkpoint, time, options, streams);
    }

    /** Has the leader commit the sinks, and records it if the job has thereby finished for good. */
    @Override
    public void notifyCheckpointComplete(long checkpoint) throws Exception {
        super.notifyCheckpointComplete(checkpoint);
        byte[] answer = request(Frame.Tag.STORED, checkpoint, Frame.EMPTY);
        boolean hasFinished = answer.length > 0;
        if (hasFinished) {
            try {
                SnapshotFinder.markFinished(JobJar.readList("roots"), JobJar.readMap("settings").get("lineage"));
            } catch (ProgramException error) {
                throw Failure.from(error);
            }
        }
    }

    @Override
    public void close() throws Exception {
        LeaderChannel.unregister(getMetricGroup());
        super.close();
    }
}
