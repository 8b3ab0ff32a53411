import java.time.Duration;
import java.time.LocalDate;
import java.util.Arrays;
import java.util.stream.IntStream;
import org.apache.flink.api.common.eventtime.WatermarkStrategy;
import org.apache.flink.api.common.functions.FlatMapFunction;
import org.apache.flink.api.common.functions.JoinFunction;
import org.apache.flink.api.common.functions.ReduceFunction;
import org.apache.flink.api.common.typeinfo.TypeInformation;
import org.apache.flink.api.common.typeinfo.Types;
import org.apache.flink.api.connector.source.Source;
import org.apache.flink.api.java.tuple.Tuple;
import org.apache.flink.api.java.tuple.Tuple2;
import org.apache.flink.api.java.tuple.Tuple3;
import org.apache.flink.streaming.api.datastream.DataStream;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.streaming.api.functions.windowing.WindowFunction;
import org.apache.flink.streaming.api.windowing.assigners.EventTimeSessionWindows;
import org.apache.flink.streaming.api.windowing.assigners.GlobalWindows;
import org.apache.flink.streaming.api.windowing.assigners.SlidingEventTimeWindows;
import org.apache.flink.streaming.api.windowing.assigners.TumblingEventTimeWindows;
import org.apache.flink.streaming.api.windowing.windows.TimeWindow;

/** One job per workload. Each returns the stream of its rows' hashes. */
record Jobs(StreamExecutionEnvironment env, long events, String input, boolean combine) {
    private static final TypeInformation<Tuple2<Long, Long>> PAIR = Types.TUPLE(Types.LONG, Types.LONG);

    DataStream<Long> tumble() {
        var amounts = source(
                        Sources.generated(events, 0, 1, (h, time) -> Tuple2.of(Spec.key(h, Spec.KEYS), Spec.value(h))),
                        PAIR)
                .map(e -> {
                    e.f1 = 3 * e.f1 + 1;
                    return e;
                }, PAIR)
                .filter(e -> e.f1 % 5 != 0);
        return combined(amounts, Spec.WINDOW, Jobs::add)
                .keyBy(e -> e.f0, Types.LONG)
                .window(fixed(Spec.WINDOW))
                .reduce(Jobs::add, startKeyTotal(), Types.LONG);
    }

    /** Counts per period first, so that an event updates one window and not ten. */
    DataStream<Long> slide() {
        var counts = combine
                ? combined(ones(Spec.KEYS), Spec.SLIDE_PERIOD, Jobs::add)
                : ones(Spec.KEYS).keyBy(e -> e.f0, Types.LONG).window(fixed(Spec.SLIDE_PERIOD)).reduce(Jobs::add);
        return counts.keyBy(e -> e.f0, Types.LONG)
                .window(SlidingEventTimeWindows.of(
                        Duration.ofMillis(Spec.WINDOW), Duration.ofMillis(Spec.SLIDE_PERIOD)))
                // Ten windows share each element, so it must not be updated in place.
                .reduce((a, b) -> Tuple2.of(a.f0, a.f1 + b.f1), startKeyTotal(), Types.LONG);
    }

    /** Flink also merges windows that only touch, so the gap is 1 ms shorter here. */
    DataStream<Long> sessions() {
        WindowFunction<Tuple2<Long, Long>, Long, Long, TimeWindow> row = (key, window, count, out) ->
                out.collect(Spec.rowHash(window.getStart(), window.getEnd() + 1, key, count.iterator().next().f1));
        return ones(Spec.SESSION_KEYS)
                .keyBy(e -> e.f0, Types.LONG)
                .window(EventTimeSessionWindows.withGap(Duration.ofMillis(Spec.SESSION_GAP - 1)))
                .reduce(Jobs::add, row, Types.LONG);
    }

    DataStream<Long> group() {
        String[] names = IntStream.range(0, Spec.KEYS).mapToObj(key -> "user-" + key).toArray(String[]::new);
        WindowFunction<Tuple2<String, Integer>, Long, String, TimeWindow> median = (name, window, group, out) -> {
            int[] values = new int[128];
            int count = 0;
            for (var e : group) {
                if (count == values.length) {
                    values = Arrays.copyOf(values, 2 * count);
                }
                values[count++] = e.f1;
            }
            Arrays.sort(values, 0, count);
            out.collect(Spec.rowHash(window.getStart(), Spec.fnv(name), values[(count - 1) / 2]));
        };
        Sources.Element<Tuple2<String, Integer>> element =
                (h, time) -> Tuple2.of(names[(int) Spec.key(h, Spec.KEYS)], (int) Spec.value(h));
        return source(Sources.generated(events, 0, 1, element), Types.TUPLE(Types.STRING, Types.INT))
                .keyBy(e -> e.f0, Types.STRING)
                .window(fixed(Spec.WINDOW))
                .apply(median, Types.LONG);
    }

    DataStream<Long> join() {
        Sources.Element<Tuple3<Long, Long, Integer>> element =
                (h, time) -> Tuple3.of(Spec.key(h, Spec.JOIN_KEYS), time, (int) Spec.value(h));
        TypeInformation<Tuple3<Long, Long, Integer>> type = Types.TUPLE(Types.LONG, Types.LONG, Types.INT);
        JoinFunction<Tuple3<Long, Long, Integer>, Tuple3<Long, Long, Integer>, Long> row =
                (left, right) -> Spec.rowHash(left.f1 - left.f1 % Spec.WINDOW, left.f0, left.f2, right.f2);
        return source(Sources.generated(events, 0, 2, element), type)
                .join(source(Sources.generated(events, 1, 2, element), type))
                .where(e -> e.f0, Types.LONG)
                .equalTo(e -> e.f0, Types.LONG)
                .window(fixed(Spec.WINDOW))
                .apply(row, Types.LONG);
    }

    DataStream<Long> wordcount() {
        FlatMapFunction<String, Tuple2<String, Long>> split = (line, out) -> {
            for (int start = 0, end; start < line.length(); start = end + 1) {
                end = line.indexOf(' ', start);
                end = end < 0 ? line.length() : end;
                out.collect(Tuple2.of(line.substring(start, end), 1L));
            }
        };
        var words = source(Sources.lines(input), Types.STRING).flatMap(split, Types.TUPLE(Types.STRING, Types.LONG));
        return combined(words, Long.MAX_VALUE, Jobs::add)
                .keyBy(e -> e.f0, Types.STRING)
                .window(GlobalWindows.createWithEndOfStreamTrigger())
                .reduce(Jobs::add)
                .map(e -> Spec.rowHash(Spec.fnv(e.f0), e.f1), Types.LONG);
    }

    DataStream<Long> csv() {
        ReduceFunction<Tuple3<String, Long, Long>> add = (a, b) -> {
            a.f1 += b.f1;
            a.f2 += b.f2;
            return a;
        };
        WindowFunction<Tuple3<String, Long, Long>, Long, String, TimeWindow> row = (key, window, totals, out) -> {
            var total = totals.iterator().next();
            out.collect(Spec.rowHash(window.getStart(), Spec.fnv(key), total.f1, total.f2));
        };
        var records = source(Sources.lines(input), Types.STRING)
                .filter(line -> !line.startsWith("time,"))
                .assignTimestampsAndWatermarks(
                        WatermarkStrategy.<String>noWatermarks().withTimestampAssigner((line, none) -> parseTime(line)))
                .map(line -> {
                    int comma = line.indexOf(',', 25);
                    return Tuple3.of(line.substring(25, comma), 1L, (long) digits(line, comma + 1, line.length()));
                }, Types.<Tuple3<String, Long, Long>>TUPLE(Types.STRING, Types.LONG, Types.LONG));
        return combined(records, Spec.HOUR, add)
                .keyBy(e -> e.f0, Types.STRING)
                .window(fixed(Spec.HOUR))
                .reduce(add, row, Types.LONG);
    }

    private <T> DataStream<T> source(Source<T, ?, ?> source, TypeInformation<T> type) {
        return env.fromSource(source, WatermarkStrategy.noWatermarks(), "source", type);
    }

    private DataStream<Tuple2<Long, Long>> ones(int keys) {
        return source(Sources.generated(events, 0, 1, (h, time) -> Tuple2.of(Spec.key(h, keys), 1L)), PAIR);
    }

    private <T extends Tuple> DataStream<T> combined(DataStream<T> stream, long size, ReduceFunction<T> reduce) {
        return combine ? stream.transform("combine", stream.getType(), new Combiner<>(size, reduce)) : stream;
    }

    private static TumblingEventTimeWindows fixed(long size) {
        return TumblingEventTimeWindows.of(Duration.ofMillis(size));
    }

    private static <K> Tuple2<K, Long> add(Tuple2<K, Long> total, Tuple2<K, Long> more) {
        total.f1 += more.f1;
        return total;
    }

    private static WindowFunction<Tuple2<Long, Long>, Long, Long, TimeWindow> startKeyTotal() {
        return (key, window, total, out) ->
                out.collect(Spec.rowHash(window.getStart(), key, total.iterator().next().f1));
    }

    /** Reads a timestamp such as 2024-01-01T00:00:00.000Z from the start of a line. */
    private static long parseTime(String s) {
        long days = LocalDate.of(digits(s, 0, 4), digits(s, 5, 7), digits(s, 8, 10)).toEpochDay();
        long seconds = ((days * 24 + digits(s, 11, 13)) * 60 + digits(s, 14, 16)) * 60 + digits(s, 17, 19);
        return seconds * 1000 + digits(s, 20, 23);
    }

    private static int digits(String s, int from, int to) {
        int n = 0;
        for (int i = from; i < to; i++) {
            n = n * 10 + s.charAt(i) - '0';
        }
        return n;
    }
}
