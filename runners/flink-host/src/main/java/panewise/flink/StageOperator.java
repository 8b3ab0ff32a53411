package panewise.flink;

import java.lang.reflect.Method;
import java.util.HashMap;
import java.util.Iterator;
import java.util.Map;
import java.util.OptionalLong;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.flink.api.common.state.MapState;
import org.apache.flink.api.common.state.MapStateDescriptor;
import org.apache.flink.api.common.typeinfo.Types;
import org.apache.flink.runtime.checkpoint.CheckpointOptions;
import org.apache.flink.runtime.state.CheckpointStreamFactory;
import org.apache.flink.runtime.state.StateInitializationContext;
import org.apache.flink.streaming.api.operators.OperatorSnapshotFutures;
import org.apache.flink.streaming.api.operators.StreamOperatorParameters;
import org.apache.flink.streaming.api.watermark.Watermark;
import org.apache.flink.streaming.runtime.tasks.StreamTask;
import panewise.cluster.Frame;

/**
 * One instance of a stage, whose steps run in a child process called a <em>worker</em>.
 *
 * <p>The worker holds its own keyed state, and at each barrier adds entries to a <em>state log</em>
 * for each key group. This operator keeps those logs in Flink's keyed state, so that Flink
 * checkpoints and rescales them. A restored worker fetches the logs of its key groups.
 */
final class StageOperator extends ChildProcessOperator {
    private final StageLayout stage;
    /** The parallelism of the job's stages as JSON, which only the child reads. */
    private final byte[] jobLayout;
    /** The latest value of each of the worker's metrics, by name. */
    private final Map<String, AtomicLong> gauges = new HashMap<>();
    /** The entries of the current key group's log by number, or null if the stage is not keyed. */
    private MapState<Long, byte[]> stateLog;
    /** Whether the input has ended or a savepoint has stopped the job. Nothing is emitted then. */
    private boolean isOutputClosed;

    StageOperator(StreamOperatorParameters<byte[]> parameters, StageLayout stage, byte[] jobLayout) {
        super(parameters);
        this.stage = stage;
        this.jobLayout = jobLayout;
    }

    @Override
    public void initializeState(StateInitializationContext context) {
        if (stage.isKeyed()) {
            stateLog = context.getKeyedStateStore()
                    .getMapState(new MapStateDescriptor<>("log", Types.LONG, RecordRouter.BYTES));
        }
    }

    /** Starts the worker, unless Flink has changed the parallelism since the job was planned. */
    @Override
    public void open() throws Exception {
        int instances = environment.getTaskInfo().getNumberOfParallelSubtasks();
        if (instances != stage.instances()) {
            throw Failure.fatal("step `" + stage.name() + "` is planned for " + stage.instances() + " workers,"
                    + " and has " + instances + "\n  help: to rescale, stop the job and submit it again");
        }
        startChild(stage.index(), jobLayout);
    }

    @Override
    void handleInTaskThread(Frame frame) throws Exception {
        switch (frame.tag()) {
            case RECORD -> {
                if (!isOutputClosed) {
                    RecordRouter.emit(frame, output, environment);
                }
            }
            case WATERMARK -> {
                if (!isOutputClosed) {
                    output.emitWatermark(new Watermark(frame.watermarkMillis()));
                }
            }
            case GAUGE -> gauges.computeIfAbsent(frame.text(), this::registerGauge).set(frame.gaugeValue());
            case PUT -> selectLog(frame.keyGroup()).put(frame.entryNumber(), frame.payload());
            case TRIM -> removeEntriesBelow(frame.keyGroup(), frame.entryNumber());
            case FETCH -> sendEntries(frame.keyGroup());
            default -> throw new IllegalStateException("a worker has sent the unexpected frame " + frame.tag());
        }
    }

    /** Sets Flink's current key to a key group's key, and returns the log of that group. */
    private MapState<Long, byte[]> selectLog(int keyGroup) {
        setCurrentKey(RecordRouter.keyOf(keyGroup));
        return stateLog;
    }

    /** Removes the entries of a key group's log whose numbers are below {@code firstKept}. */
    private void removeEntriesBelow(int keyGroup, long firstKept) throws Exception {
        Iterator<Map.Entry<Long, byte[]>> entries = selectLog(keyGroup).iterator();
        while (entries.hasNext()) {
            if (entries.next().getKey() < firstKept) {
                entries.remove();
            }
        }
    }

    /** Sends the worker all the entries of a key group's log. */
    private void sendEntries(int keyGroup) throws Exception {
        for (Map.Entry<Long, byte[]> entry : selectLog(keyGroup).entries()) {
            child.writeControl(Frame.entry(entry.getKey(), entry.getValue()));
        }
        child.writeControl(Frame.endOfEntries());
    }

    /** Registers a gauge with Flink, and returns the holder of its value. */
    private AtomicLong registerGauge(String name) {
        AtomicLong value = new AtomicLong();
        getMetricGroup().gauge(name, value::get);
        return value;
    }

    /**
     * Gives the worker the barrier, and waits until it has sent its output and state. The worker
     * then pauses until {@link #snapshotState}, so that nothing changes before Flink's snapshot.
     */
    @Override
    public void prepareSnapshotPreBarrier(long checkpoint) throws Exception {
        if (!isStopped) {
            request(Frame.Tag.BARRIER, checkpoint, Frame.barrierPayload(isStopBarrier(checkpoint)));
        }
    }

    /**
     * Returns whether the job stops at this checkpoint. Flink's API tells an operator only after
     * the barrier has gone downstream, which is too late to emit the input that a source has
     * fetched. So this method asks the task, by reflection.
     */
    private boolean isStopBarrier(long checkpoint) throws ReflectiveOperationException {
        Method stopSavepoint = StreamTask.class.getDeclaredMethod("getSynchronousSavepointId");
        stopSavepoint.setAccessible(true);
        return OptionalLong.of(checkpoint).equals(stopSavepoint.invoke(getContainingTask()));
    }

    /** Lets the worker go on, unless the job is stopping, and snapshots the state logs. */
    @Override
    public OperatorSnapshotFutures snapshotState(long checkpoint, long time, CheckpointOptions options,
            CheckpointStreamFactory streams) throws Exception {
        if (isStopSavepoint(options)) {
            isStopped = true;
        }
        if (isStopped) {
            isOutputClosed = true;
        } else {
            child.writeControl(Frame.of(Frame.Tag.RESUME, Frame.EMPTY));
        }
        return super.snapshotState(checkpoint, time, options, streams);
    }

    /**
     * Tells the worker that a checkpoint is stored, so that it runs its commit callbacks, such as
     * acknowledgements to a message broker.
     */
    @Override
    public void notifyCheckpointComplete(long checkpoint) throws Exception {
        super.notifyCheckpointComplete(checkpoint);
        CompletableFuture<byte[]> reply = requestAheadOfInput(Frame.Tag.STORED, checkpoint);
        // The task may close next, which would kill the worker before it has finished.
        if (isOutputClosed) {
            inbox.await(reply);
        }
    }

    @Override
    public void endInput() throws Exception {
        super.endInput();
        isOutputClosed = true;
    }
}
