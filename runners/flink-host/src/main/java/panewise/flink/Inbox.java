package panewise.flink;

import java.util.HashMap;
import java.util.Map;
import java.util.concurrent.ArrayBlockingQueue;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.RejectedExecutionException;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.function.Supplier;
import org.apache.flink.api.common.operators.MailboxExecutor;
import org.apache.flink.util.function.ThrowingConsumer;
import panewise.cluster.Frame;

/**
 * A queue that brings a child's frames from the reader thread to the task's thread. The inbox posts
 * a mail (an action) to the task's mailbox, and that mail handles the queued frames in order.
 *
 * <p>The <em>child</em> is the process that does an operator's work, and a <em>frame</em> is one
 * message from that process. The <em>reader thread</em> reads the child's socket.
 */
final class Inbox {
    /** The number of queued frames at which the reader thread blocks. */
    private static final int MAX_QUEUED_FRAMES = 16;
    /** The time between checks for a failed child, while waiting without the mailbox. */
    private static final long POLL_MILLIS = 20;

    private final MailboxExecutor mailbox;
    /** A supplier of a future that completes when the task's output can take more records. */
    private final Supplier<CompletableFuture<?>> outputAvailability;
    /** The consumer of every frame that is not the reply to a request. */
    private final ThrowingConsumer<Frame, Exception> handler;
    private final BlockingQueue<Frame> frames = new ArrayBlockingQueue<>(MAX_QUEUED_FRAMES);
    /**
     * The replies that have not arrived, by request number. Only the task's thread uses the map.
     */
    private final Map<Integer, CompletableFuture<byte[]>> pendingReplies = new HashMap<>();
    /** Whether a call to {@link #drain} is on its way, so that no further mail is needed. */
    private final AtomicBoolean isDrainScheduled = new AtomicBoolean();
    /** The error with which the reader thread has ended, or null. */
    private volatile RuntimeException failure;

    Inbox(MailboxExecutor mailbox, Supplier<CompletableFuture<?>> outputAvailability,
            ThrowingConsumer<Frame, Exception> handler) {
        this.mailbox = mailbox;
        this.outputAvailability = outputAvailability;
        this.handler = handler;
    }

    /** Queues a frame for the task's thread. Blocks while the queue is full. */
    void put(Frame frame) throws InterruptedException {
        frames.put(frame);
        wake();
    }

    /** Makes the task's thread throw this error, after it has handled the queued frames. */
    void fail(RuntimeException error) {
        failure = error;
        wake();
    }

    /** Schedules a drain of the queue, which also wakes the task's thread if that is yielding. */
    void wake() {
        boolean wasScheduled = isDrainScheduled.getAndSet(true);
        if (!wasScheduled) {
            postDrain();
        }
    }

    /** Returns a future for the payload of the reply to a request. */
    CompletableFuture<byte[]> expectReply(int request) {
        return pendingReplies.computeIfAbsent(request, key -> new CompletableFuture<>());
    }

    /**
     * Handles frames until a reply has arrived, and returns the reply.
     *
     * <p>A task that is ending closes its mailbox first, and then acts on the checkpoint notices
     * and barriers that are left in the mailbox. This method then reads the queue directly.
     */
    byte[] await(CompletableFuture<byte[]> reply) throws Exception {
        boolean isMailboxOpen = postDrain();
        while (!reply.isDone()) {
            if (isMailboxOpen) {
                mailbox.yield();
            } else {
                pollFrame();
            }
        }
        return reply.join();
    }

    /** Waits briefly for a frame and handles it, without using the mailbox. */
    private void pollFrame() throws Exception {
        Frame frame = frames.poll(POLL_MILLIS, TimeUnit.MILLISECONDS);
        if (frame == null) {
            throwIfChildFailed();
        } else {
            dispatch(frame);
        }
    }

    /** Posts a mail that calls {@link #drain}. Returns false if the mailbox is closed. */
    private boolean postDrain() {
        try {
            mailbox.execute(this::drain, "Frames from a worker");
            return true;
        } catch (RejectedExecutionException closed) {
            return false;
        }
    }

    /** Handles the frames that are queued now, or postpones that under back pressure. */
    private void drain() throws Exception {
        // Blocking on a back-pressured output would keep barriers out, and hide the back pressure
        // from Flink.
        CompletableFuture<?> available = outputAvailability.get();
        if (!available.isDone()) {
            available.thenRun(this::postDrain);
            return;
        }
        isDrainScheduled.set(false);
        for (int remaining = frames.size(); remaining > 0; remaining--) {
            dispatch(frames.remove());
        }
        throwIfChildFailed();
    }

    /** Completes a request with its reply, or passes any other frame to the handler. */
    private void dispatch(Frame frame) throws Exception {
        if (frame.tag() == Frame.Tag.DONE) {
            pendingReplies.remove(frame.request()).complete(frame.payload());
        } else {
            handler.accept(frame);
        }
    }

    /** Throws the child's failure, once all the frames before the failure have been handled. */
    private void throwIfChildFailed() {
        if (failure != null && frames.isEmpty()) {
            throw failure;
        }
    }
}
