package panewise.flink;

import java.util.Map;
import java.util.Queue;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.ConcurrentLinkedQueue;
import org.apache.flink.metrics.MetricGroup;

/** How the {@link Leader} reaches the {@link Head}. A job's graph can have no cycle, so the two share a slot. */
final class Meeting {
    private static final Map<String, Meeting> ALL = new ConcurrentHashMap<>();

    final CompletableFuture<Void> started = new CompletableFuture<>();
    final CompletableFuture<Void> finished = new CompletableFuture<>();
    final Queue<Frame> orders = new ConcurrentLinkedQueue<>();
    volatile Runnable onOrder = () -> { };

    /** That of this attempt. All of a job's tasks restart together, so they count attempts alike. */
    static Meeting of(MetricGroup task) {
        return ALL.computeIfAbsent(attempt(task), attempt -> new Meeting());
    }

    static void leave(MetricGroup task) {
        ALL.remove(attempt(task));
    }

    private static String attempt(MetricGroup task) {
        return task.getAllVariables().get("<job_id>") + "/" + task.getAllVariables().get("<task_attempt_num>");
    }

    void order(Frame frame) {
        orders.add(frame);
        onOrder.run();
    }
}
