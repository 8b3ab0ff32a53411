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

/** One instance of a stage. Flink keeps the log of its keyed state, as numbered entries for each key group. */
final class Stage extends Hosting {
    private final Layout layout;
    private final byte[] plan;
    private final Map<String, AtomicLong> gauges = new HashMap<>();
    private MapState<Long, byte[]> log;
    /** Whether its input has ended, or a savepoint has stopped it. */
    private boolean isOver;

    Stage(StreamOperatorParameters<byte[]> parameters, Layout layout, byte[] plan) {
        super(parameters);
        this.layout = layout;
        this.plan = plan;
    }

    @Override
    public void initializeState(StateInitializationContext context) {
        if (layout.isKeyed()) {
            log = context.getKeyedStateStore().getMapState(new MapStateDescriptor<>("log", Types.LONG, Routes.BYTES));
        }
    }

    @Override
    public void open() throws Exception {
        int instances = environment.getTaskInfo().getNumberOfParallelSubtasks();
        if (instances != layout.instances()) {
            throw Failure.fatal("step `" + layout.name() + "` is planned for " + layout.instances() + " workers,"
                    + " and has " + instances + "\n  help: to rescale, stop the job and submit it again");
        }
        launch(layout.number(), plan);
    }

    @Override
    void handle(Frame frame) throws Exception {
        switch (frame.tag()) {
            case DATA -> {
                if (!isOver) {
                    Routes.emit(frame, output, environment);
                }
            }
            case WATERMARK -> {
                if (!isOver) {
                    output.emitWatermark(new Watermark(frame.b()));
                }
            }
            case GAUGE -> gauges.computeIfAbsent(frame.text(), this::gauge).set(frame.b());
            case PUT -> logOf(frame).put(frame.b(), frame.payload());
            case TRIM -> {
                for (Iterator<Map.Entry<Long, byte[]>> entries = logOf(frame).iterator(); entries.hasNext();) {
                    if (entries.next().getKey() < frame.b()) {
                        entries.remove();
                    }
                }
            }
            case FETCH -> {
                for (Map.Entry<Long, byte[]> entry : logOf(frame).entries()) {
                    child.signal(new Frame(Frame.Tag.ENTRY, 1, entry.getKey(), entry.getValue()));
                }
                child.signal(new Frame(Frame.Tag.ENTRY, 0, 0, Frame.EMPTY));
            }
            default -> throw new IllegalStateException("a stage has sent " + frame.tag());
        }
    }

    private MapState<Long, byte[]> logOf(Frame frame) {
        setCurrentKey(Routes.key(frame.a()));
        return log;
    }

    private AtomicLong gauge(String name) {
        AtomicLong value = new AtomicLong();
        getMetricGroup().gauge(name, value::get);
        return value;
    }

    /** The child then waits, so that nothing comes between this and the snapshot. */
    @Override
    public void prepareSnapshotPreBarrier(long checkpoint) throws Exception {
        if (!isStopped) {
            call(Frame.Tag.BARRIER, checkpoint, (byte) (isStopBarrier(checkpoint) ? 1 : 0));
        }
    }

    /**
     * Returns whether the job stops at this checkpoint. Flink's API tells an operator only after the barrier has gone
     * downstream, which is too late to emit the input that a source has fetched. So this method asks the task.
     */
    private boolean isStopBarrier(long checkpoint) throws ReflectiveOperationException {
        Method stopSavepoint = StreamTask.class.getDeclaredMethod("getSynchronousSavepointId");
        stopSavepoint.setAccessible(true);
        return OptionalLong.of(checkpoint).equals(stopSavepoint.invoke(getContainingTask()));
    }

    @Override
    public OperatorSnapshotFutures snapshotState(long checkpoint, long time, CheckpointOptions options,
            CheckpointStreamFactory streams) throws Exception {
        isStopped |= stops(options);
        if (isStopped) {
            isOver = true;
        } else {
            child.signal(new Frame(Frame.Tag.GO, 0, 0, Frame.EMPTY));
        }
        return super.snapshotState(checkpoint, time, options, streams);
    }

    @Override
    public void notifyCheckpointComplete(long checkpoint) throws Exception {
        super.notifyCheckpointComplete(checkpoint);
        CompletableFuture<byte[]> done = ask(Frame.Tag.COMPLETE, checkpoint, Frame.EMPTY, true);
        if (isOver) {
            inbox.await(done);
        }
    }

    @Override
    public void endInput() throws Exception {
        call(Frame.Tag.END, 0);
        isOver = true;
    }
}
