import java.io.IOException;
import java.io.RandomAccessFile;
import java.io.Serializable;
import java.nio.charset.StandardCharsets;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import org.apache.flink.api.common.eventtime.Watermark;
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

/** Parallel sources in which each subtask works out its own share, so there are no splits. */
final class Sources {
    /** Emits the next piece of a subtask's share, or returns false at its end. */
    interface Cursor<T> {
        boolean advance(ReaderOutput<T> out) throws IOException;
    }

    interface Share<T> extends Serializable {
        Cursor<T> open(int worker, int workers) throws IOException;
    }

    /** Makes the element for an index, given mix(index) and the event's time. */
    interface Element<T> extends Serializable {
        T make(long h, long time);
    }

    /** The events with indices first, first + step and so on, with a watermark after each block. */
    static <T> Source<T, ?, ?> generated(long events, int first, int step, Element<T> element) {
        return new Parallel<T>((worker, workers) -> new Cursor<T>() {
            long block = worker * Spec.BLOCK;

            @Override
            public boolean advance(ReaderOutput<T> out) {
                if (block >= events) {
                    return false;
                }
                long end = Math.min(events, block + Spec.BLOCK);
                for (long index = block + first; index < end; index += step) {
                    long h = Spec.mix(index);
                    long time = Spec.time(index, h);
                    out.collect(element.make(h, time), time);
                }
                // A Flink watermark is inclusive, and Jobs.sessions shortens the gap by 1 ms.
                out.emitWatermark(new Watermark(Spec.watermark(end) - 2));
                block += workers * Spec.BLOCK;
                return true;
            }
        });
    }

    /** The lines of a file, read in parallel, which Flink's own TextLineInputFormat does not do. */
    static Source<String, ?, ?> lines(String path) {
        return new Parallel<String>((worker, workers) -> new Lines(path, worker, workers));
    }

    private static final class Lines implements Cursor<String> {
        private final RandomAccessFile file;
        private final byte[] buffer = new byte[128 << 10];
        private final long end;
        private long position;

        Lines(String path, int worker, int workers) throws IOException {
            file = new RandomAccessFile(path, "r");
            end = file.length() * (worker + 1) / workers;
            position = file.length() * worker / workers;
            if (position > 0) {
                file.seek(position - 1);
                file.readLine();
                position = file.getFilePointer();
            }
        }

        @Override
        public boolean advance(ReaderOutput<String> out) throws IOException {
            if (position >= end) {
                file.close();
                return false;
            }
            file.seek(position);
            String chunk = new String(buffer, 0, file.read(buffer), StandardCharsets.ISO_8859_1);
            int start = 0;
            for (int feed; position + start < end && (feed = chunk.indexOf('\n', start)) >= 0; start = feed + 1) {
                out.collect(chunk.substring(start, feed));
            }
            if (start == 0) {
                throw new IOException("no line feed after byte " + position);
            }
            position += start;
            return true;
        }
    }

    private static final class Parallel<T> implements Source<T, SourceSplit, Void> {
        private final Share<T> share;

        Parallel(Share<T> share) {
            this.share = share;
        }

        @Override
        public SourceReader<T, SourceSplit> createReader(SourceReaderContext context) throws IOException {
            Cursor<T> cursor = share.open(context.getIndexOfSubtask(), context.currentParallelism());
            return new SourceReader<>() {
                @Override
                public InputStatus pollNext(ReaderOutput<T> out) throws IOException {
                    return cursor.advance(out) ? InputStatus.MORE_AVAILABLE : InputStatus.END_OF_INPUT;
                }

                @Override public CompletableFuture<Void> isAvailable() {
                    return CompletableFuture.completedFuture(null);
                }
                @Override public List<SourceSplit> snapshotState(long checkpoint) { return List.of(); }
                @Override public void start() {}
                @Override public void addSplits(List<SourceSplit> splits) {}
                @Override public void notifyNoMoreSplits() {}
                @Override public void close() {}
            };
        }

        @Override
        public SplitEnumerator<SourceSplit, Void> createEnumerator(SplitEnumeratorContext<SourceSplit> context) {
            return new SplitEnumerator<>() {
                @Override public Void snapshotState(long checkpoint) { return null; }
                @Override public void start() {}
                @Override public void handleSplitRequest(int subtask, String host) {}
                @Override public void addSplitsBack(List<SourceSplit> splits, int subtask) {}
                @Override public void addReader(int subtask) {}
                @Override public void close() {}
            };
        }

        @Override
        public SplitEnumerator<SourceSplit, Void> restoreEnumerator(
                SplitEnumeratorContext<SourceSplit> context, Void state) {
            return createEnumerator(context);
        }

        @Override public Boundedness getBoundedness() { return Boundedness.BOUNDED; }
        @Override public SimpleVersionedSerializer<SourceSplit> getSplitSerializer() { return new Nothing<>(); }
        @Override public SimpleVersionedSerializer<Void> getEnumeratorCheckpointSerializer() { return new Nothing<>(); }
    }

    private static final class Nothing<T> implements SimpleVersionedSerializer<T> {
        @Override public int getVersion() { return 1; }
        @Override public byte[] serialize(T value) { return new byte[0]; }
        @Override public T deserialize(int version, byte[] bytes) { return null; }
    }
}
