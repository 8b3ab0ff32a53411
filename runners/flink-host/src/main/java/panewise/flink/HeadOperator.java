package panewise.flink;

import java.util.concurrent.RejectedExecutionException;
import org.apache.flink.api.common.operators.MailboxExecutor;
import org.apache.flink.streaming.api.operators.AbstractStreamOperator;
import org.apache.flink.streaming.api.operators.BoundedOneInput;
import org.apache.flink.streaming.api.operators.OneInputStreamOperator;
import org.apache.flink.streaming.api.operators.StreamOperatorParameters;
import org.apache.flink.streaming.api.watermark.Watermark;
import org.apache.flink.streaming.runtime.streamrecord.StreamRecord;
import panewise.cluster.Frame;

/**
 * The operator before all stages, which passes the leader's commands on to them. It has one
 * instance, so all stages get a command before the same barrier.
 *
 * <p>The <em>leader</em> is the child process of the {@link LeaderOperator}, at the end of the
 * job's graph. Its <em>commands</em> tell the workers (the processes that run the stages) to start,
 * to drain or to prepare for a stop.
 */
final class HeadOperator extends AbstractStreamOperator<byte[]>
        implements OneInputStreamOperator<byte[], byte[]>, BoundedOneInput {
    private final MailboxExecutor mailbox;
    private LeaderChannel leader;

    HeadOperator(StreamOperatorParameters<byte[]> parameters) {
        super(parameters);
        mailbox = parameters.getMailboxExecutor();
    }

    /**
     * Waits until the leader has queued the commands that start the workers. Flink begins no
     * checkpoint until every task is open, so no barrier can overtake those commands.
     */
    @Override
    public void open() throws Exception {
        leader = LeaderChannel.forAttempt(getMetricGroup());
        leader.started.get();
        leader.setCommandListener(this::scheduleCommands);
        scheduleCommands();
        // Flink shows the lowest watermark of a stage's inputs, so this input must not hold it
        // back.
        mailbox.execute(() -> output.emitWatermark(Watermark.MAX_WATERMARK), "The last watermark");
    }

    /** Has the task's thread emit the queued commands. Any thread may call this method. */
    private void scheduleCommands() {
        try {
            mailbox.execute(this::emitCommands, "Commands from the leader");
        } catch (RejectedExecutionException stopped) {
            LOG.debug("A command came after the job had been stopped", stopped);
        }
    }

    /** Sends each queued command to its stage. */
    private void emitCommands() {
        for (Frame command = leader.pollCommand(); command != null; command = leader.pollCommand()) {
            RecordRouter.emit(command, output, getContainingTask().getEnvironment());
        }
    }

    /** Does nothing, because the {@link BarrierSource} emits no records. */
    @Override
    public void processElement(StreamRecord<byte[]> element) {
    }

    @Override
    public void prepareSnapshotPreBarrier(long checkpoint) {
        emitCommands();
    }

    @Override
    public void endInput() {
        leader.removeCommandListener();
        emitCommands();
    }

    @Override
    public void close() throws Exception {
        if (leader != null) {
            leader.removeCommandListener();
        }
        LeaderChannel.unregister(getMetricGroup());
        super.close();
    }
}
