package panewise.flink;

import java.util.Map;
import java.util.Queue;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.ConcurrentLinkedQueue;
import org.apache.flink.metrics.MetricGroup;
import panewise.cluster.Frame;

/**
 * The in-memory path from the {@link LeaderOperator} back to the {@link HeadOperator} and the
 * {@link BarrierSource}. A Flink job's graph cannot have a cycle, so these operators share a slot
 * and find their channel in a static map.
 *
 * <p>The <em>leader</em> is the child process of the {@link LeaderOperator}. Its <em>commands</em>
 * go to the workers, which are the processes that run the stages. An <em>attempt</em> is one run of
 * the job between restarts.
 */
final class LeaderChannel {
    /** The channels in this JVM, by job and attempt. */
    private static final Map<String, LeaderChannel> CHANNELS = new ConcurrentHashMap<>();
    private static final Runnable NO_LISTENER = () -> { };

    /** A future that completes once the leader has queued the commands that start the workers. */
    final CompletableFuture<Void> started = new CompletableFuture<>();
    /** A future that completes when the leader wants the job's input to end. */
    final CompletableFuture<Void> finishing = new CompletableFuture<>();
    private final Queue<Frame> commands = new ConcurrentLinkedQueue<>();
    private volatile Runnable commandListener = NO_LISTENER;

    /**
     * Returns the channel of the attempt that a task belongs to. All of a job's tasks restart
     * together, so they have the same attempt number.
     */
    static LeaderChannel forAttempt(MetricGroup taskMetrics) {
        return CHANNELS.computeIfAbsent(attemptKey(taskMetrics), key -> new LeaderChannel());
    }

    /** Removes the channel of a task's attempt from the static map. */
    static void unregister(MetricGroup taskMetrics) {
        CHANNELS.remove(attemptKey(taskMetrics));
    }

    /**
     * Returns a key for the job and attempt, which Flink gives as variables of a task's metrics.
     */
    private static String attemptKey(MetricGroup taskMetrics) {
        Map<String, String> variables = taskMetrics.getAllVariables();
        return variables.get("<job_id>") + "/" + variables.get("<task_attempt_num>");
    }

    /** Queues a command from the leader to a worker, and calls the listener. */
    void sendCommand(Frame command) {
        commands.add(command);
        commandListener.run();
    }

    /** Removes and returns the oldest command, or returns null if there is none. */
    Frame pollCommand() {
        return commands.poll();
    }

    /** Sets the action that runs in the sender's thread after each command is queued. */
    void setCommandListener(Runnable listener) {
        commandListener = listener;
    }

    void removeCommandListener() {
        commandListener = NO_LISTENER;
    }
}
