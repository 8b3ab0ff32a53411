package panewise.flink;

import java.util.List;
import java.util.concurrent.CompletableFuture;
import org.apache.flink.api.connector.source.Boundedness;
import org.apache.flink.api.connector.source.ReaderOutput;
import org.apache.flink.api.connector.source.Source;
import org.apache.flink.api.connector.source.SourceReader;
import org.apache.flink.api.connector.source.SourceReaderContext;
import org.apache.flink.api.connector.source.SourceSplit;
import org.apache.flink.api.connector.source.SplitEnumerator;
import org.apache.flink.api.connector.source.SplitEnumeratorContext;
import org.apache.flink.core.io.InputStatus;
import org.apache.flink.core.io.SimpleVersionedSerializer;
import panewise.cluster.Frame;

/**
 * The only source that Flink knows of. It emits checkpoint barriers and no records, since the
 * pipeline's own sources run in workers, which are the child processes of later operators.
 *
 * <p>This source ends only when the leader (the process that commits the sinks) has committed the
 * last output. So no task ends early, which would take the task's state out of later checkpoints.
 *
 * <p>Flink requires an enumerator state that is not null, so that state is always {@code true}.
 */
final class BarrierSource implements Source<byte[], SourceSplit, Boolean> {
    @Override
    public Boundedness getBoundedness() {
        return Boundedness.CONTINUOUS_UNBOUNDED;
    }

    @Override
    public SourceReader<byte[], SourceSplit> createReader(SourceReaderContext context) {
        return new Reader(LeaderChannel.forAttempt(context.metricGroup()).finishing);
    }

    @Override
    public SplitEnumerator<SourceSplit, Boolean> createEnumerator(SplitEnumeratorContext<SourceSplit> context) {
        return new EmptyEnumerator();
    }

    @Override
    public SplitEnumerator<SourceSplit, Boolean> restoreEnumerator(SplitEnumeratorContext<SourceSplit> context,
            Boolean state) {
        return new EmptyEnumerator();
    }

    @Override
    public SimpleVersionedSerializer<SourceSplit> getSplitSerializer() {
        return new ConstantSerializer<>(null);
    }

    @Override
    public SimpleVersionedSerializer<Boolean> getEnumeratorCheckpointSerializer() {
        return new ConstantSerializer<>(true);
    }

    /** A reader that has no records, and that ends when the future {@code finishing} completes. */
    private record Reader(CompletableFuture<Void> finishing) implements SourceReader<byte[], SourceSplit> {
        @Override
        public CompletableFuture<Void> isAvailable() {
            return finishing;
        }

        @Override
        public InputStatus pollNext(ReaderOutput<byte[]> output) {
            return finishing.isDone() ? InputStatus.END_OF_INPUT : InputStatus.NOTHING_AVAILABLE;
        }

        @Override
        public List<SourceSplit> snapshotState(long checkpoint) {
            return List.of();
        }

        @Override
        public void start() {
        }

        @Override
        public void addSplits(List<SourceSplit> splits) {
        }

        @Override
        public void notifyNoMoreSplits() {
        }

        @Override
        public void close() {
        }
    }

    /** An enumerator that has no splits to assign. */
    private static final class EmptyEnumerator implements SplitEnumerator<SourceSplit, Boolean> {
        @Override
        public Boolean snapshotState(long checkpoint) {
            return true;
        }

        @Override
        public void start() {
        }

        @Override
        public void handleSplitRequest(int subtask, String host) {
        }

        @Override
        public void addSplitsBack(List<SourceSplit> splits, int subtask) {
        }

        @Override
        public void addReader(int subtask) {
        }

        @Override
        public void close() {
        }
    }

    /** A serializer that writes no bytes, and always reads the same value. */
    private record ConstantSerializer<T>(T value) implements SimpleVersionedSerializer<T> {
        @Override
        public int getVersion() {
            return 1;
        }

        @Override
        public byte[] serialize(T ignored) {
            return Frame.EMPTY;
        }

        @Override
        public T deserialize(int version, byte[] ignored) {
            return value;
        }
    }
}
