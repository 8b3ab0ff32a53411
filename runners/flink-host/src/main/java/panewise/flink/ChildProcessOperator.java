package panewise.flink;

import java.nio.file.Path;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.LinkedBlockingQueue;
import org.apache.flink.api.common.operators.MailboxExecutor;
import org.apache.flink.runtime.checkpoint.CheckpointOptions;
import org.apache.flink.runtime.checkpoint.SavepointType;
import org.apache.flink.runtime.execution.Environment;
import org.apache.flink.runtime.io.AvailabilityProvider;
import org.apache.flink.runtime.io.network.api.writer.ResultPartitionWriter;
import org.apache.flink.streaming.api.operators.AbstractStreamOperator;
import org.apache.flink.streaming.api.operators.BoundedOneInput;
import org.apache.flink.streaming.api.operators.OneInputStreamOperator;
import org.apache.flink.streaming.api.operators.StreamOperatorParameters;
import org.apache.flink.streaming.api.watermark.Watermark;
import org.apache.flink.streaming.runtime.streamrecord.StreamRecord;
import panewise.cluster.ChildProcess;
import panewise.cluster.Frame;
import panewise.cluster.ProgramException;

/**
 * The base of the operators whose work a {@link ChildProcess} does. The child runs the user's
 * program, either as a <em>worker</em> for one instance of a stage, or as the job's one
 * <em>leader</em>, which starts the workers and commits the sinks.
 *
 * <p>One thread reads the child's frames and another writes frames to the child. The task's thread
 * acts on the frames, which reach it through an {@link Inbox}. The task's thread waits only by
 * yielding to its mailbox, so the child's output keeps draining while the child's input is blocked.
 *
 * <p>A <em>frame</em> is one message to or from the child. Each Flink record is a batch of encoded
 * elements, or a message between the leader and a worker.
 */
abstract class ChildProcessOperator extends AbstractStreamOperator<byte[]>
        implements OneInputStreamOperator<byte[], byte[]>, BoundedOneInput {
    /** The number of unwritten frames above which the task stops taking input. */
    private static final int PAUSE_ABOVE_FRAMES = 16;
    /** The number of unwritten frames at which the task takes input again. */
    private static final int RESUME_AT_FRAMES = PAUSE_ABOVE_FRAMES / 2;

    protected final Environment environment;
    protected final Inbox inbox;
    protected ChildProcess child;
    /**
     * Whether a savepoint has stopped the job. A checkpoint that was queued behind that savepoint
     * gets the same state, and the child does not see its barrier.
     */
    protected boolean isStopped;
    private final MailboxExecutor mailbox;
    /** The frames that the writer thread has yet to write to the data socket. */
    private final BlockingQueue<Frame> outgoing = new LinkedBlockingQueue<>();
    /** Whether the task's thread is waiting for {@link #outgoing} to shrink. */
    private volatile boolean isInputPaused;
    private Thread[] socketThreads = {};
    /** The number of the latest request to the child. */
    private int lastRequest;

    ChildProcessOperator(StreamOperatorParameters<byte[]> parameters) {
        super(parameters);
        environment = parameters.getContainingTask().getEnvironment();
        mailbox = parameters.getMailboxExecutor();
        inbox = new Inbox(mailbox, this::outputAvailability, this::handleInTaskThread);
    }

    /** Returns whether these options belong to a savepoint at which the job stops. */
    static boolean isStopSavepoint(CheckpointOptions options) {
        return options.getCheckpointType() instanceof SavepointType savepoint && savepoint.isSynchronous();
    }

    /** Acts on a frame from the child, in the task's thread. */
    abstract void handleInTaskThread(Frame frame) throws Exception;

    /** Acts on a frame in the reader thread, or returns false to leave it to the task's thread. */
    boolean handleInReaderThread(Frame frame) {
        return false;
    }

    /**
     * Starts the child. Its {@code role} is the index of a worker's stage, or {@link Frame#LEADER}
     * for the leader. {@code jobLayout} is JSON from which the child learns each stage's
     * parallelism.
     */
    void startChild(int role, byte[] jobLayout) throws Exception {
        Path temporaryDirectory = environment.getTaskManagerInfo().getTmpWorkingDirectory().toPath();
        boolean inheritsStdout = role == Frame.LEADER;
        try {
            child = ChildProcess.startFromJar(temporaryDirectory, inheritsStdout);
        } catch (ProgramException error) {
            throw Failure.from(error);
        }
        int instance = environment.getTaskInfo().getIndexOfThisSubtask();
        outgoing.add(new Frame(Frame.Tag.OPEN, role, instance, jobLayout));
        Thread reader = ChildProcess.startDaemonThread("reader", this::readFrames);
        Thread writer = ChildProcess.startDaemonThread("writer", this::writeFrames);
        socketThreads = new Thread[] {reader, writer};
    }

    /** Runs the reader thread, until the child fails or the operator closes. */
    private void readFrames() {
        try {
            while (true) {
                Frame frame = child.read();
                boolean isHandled = handleInReaderThread(frame);
                if (!isHandled) {
                    inbox.put(frame);
                }
            }
        } catch (ProgramException error) {
            inbox.fail(Failure.from(error));
        } catch (RuntimeException error) {
            inbox.fail(error);
        } catch (Error error) {
            inbox.fail(new IllegalStateException(error));
        } catch (InterruptedException closed) {
            Thread.currentThread().interrupt();
        }
    }

    /** Runs the writer thread, until the operator closes. */
    private void writeFrames() {
        try {
            while (true) {
                child.writeData(outgoing.take());
                if (isInputPaused && outgoing.size() <= RESUME_AT_FRAMES) {
                    // The task's thread is yielding in processElement, and needs a mail to go on.
                    inbox.wake();
                }
            }
        } catch (InterruptedException closed) {
            Thread.currentThread().interrupt();
        }
    }

    /**
     * Returns a future that completes when the task's first back-pressured output has room again.
     * The future is already complete if no output is back-pressured.
     */
    private CompletableFuture<?> outputAvailability() {
        for (ResultPartitionWriter writer : environment.getAllWriters()) {
            if (!writer.isAvailable()) {
                return writer.getAvailableFuture();
            }
        }
        return AvailabilityProvider.AVAILABLE;
    }

    /** Sends a request behind the child's queued input, waits for the answer, and returns it. */
    byte[] request(Frame.Tag tag, long checkpoint, byte[] payload) throws Exception {
        Frame frame = newRequest(tag, checkpoint, payload);
        CompletableFuture<byte[]> reply = inbox.expectReply(frame.request());
        outgoing.add(frame);
        return inbox.await(reply);
    }

    /** Sends a request on the control socket, ahead of any queued input, and does not wait. */
    CompletableFuture<byte[]> requestAheadOfInput(Frame.Tag tag, long checkpoint) {
        Frame frame = newRequest(tag, checkpoint, Frame.EMPTY);
        CompletableFuture<byte[]> reply = inbox.expectReply(frame.request());
        child.writeControl(frame);
        return reply;
    }

    private Frame newRequest(Frame.Tag tag, long checkpoint, byte[] payload) {
        lastRequest++;
        return new Frame(tag, lastRequest, checkpoint, payload);
    }

    /** Queues a record for the child, and waits if too many frames are queued. */
    @Override
    public void processElement(StreamRecord<byte[]> element) throws InterruptedException {
        byte[] record = element.getValue();
        // The record is a batch of elements. Flink has counted one, so this adds the others.
        environment.getMetricGroup().getIOMetricGroup().getNumRecordsInCounter()
                .inc(RecordRouter.elementCount(record) - 1);
        outgoing.add(Frame.of(Frame.Tag.RECORD, record));
        if (outgoing.size() > PAUSE_ABOVE_FRAMES) {
            isInputPaused = true;
            while (outgoing.size() > RESUME_AT_FRAMES) {
                mailbox.yield();
            }
            isInputPaused = false;
        }
    }

    /**
     * Ignores Flink's watermarks, which only Flink's monitoring uses. The watermarks that fire
     * windows travel inside the records.
     */
    @Override
    public void processWatermark(Watermark watermark) {
    }

    /** Tells the child that its input has ended, and waits for its answer. */
    @Override
    public void endInput() throws Exception {
        request(Frame.Tag.END, 0, Frame.EMPTY);
    }

    @Override
    public void close() throws Exception {
        for (Thread thread : socketThreads) {
            thread.interrupt();
        }
        if (child != null) {
            child.close();
        }
        super.close();
    }
}
