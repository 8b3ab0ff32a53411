package panewise.flink;

import java.nio.ByteBuffer;
import java.util.stream.IntStream;
import org.apache.flink.api.common.functions.Partitioner;
import org.apache.flink.api.common.typeinfo.PrimitiveArrayTypeInfo;
import org.apache.flink.api.common.typeinfo.TypeInformation;
import org.apache.flink.api.java.functions.KeySelector;
import org.apache.flink.runtime.execution.Environment;
import org.apache.flink.runtime.state.KeyGroupRangeAssignment;
import org.apache.flink.streaming.api.operators.Output;
import org.apache.flink.streaming.runtime.streamrecord.StreamRecord;
import org.apache.flink.util.OutputTag;

/**
 * Takes each record to one instance. A record starts with a key group that the instance owns, and then with the number
 * of its elements. The rest is opaque.
 */
final class Routes implements KeySelector<byte[], Integer>, Partitioner<Integer> {
    static final int GROUPS = 128;
    static final TypeInformation<byte[]> BYTES = PrimitiveArrayTypeInfo.BYTE_PRIMITIVE_ARRAY_TYPE_INFO;
    private static final int[] KEYS = IntStream.range(0, GROUPS).map(group -> IntStream.iterate(0, key -> key + 1)
            .filter(key -> KeyGroupRangeAssignment.assignToKeyGroup(key, GROUPS) == group)
            .findFirst().orElseThrow()).toArray();

    /** A key that Flink puts in this group. */
    static Integer key(int group) {
        return KEYS[group];
    }

    static int elements(byte[] record) {
        return ByteBuffer.wrap(record).getInt(1);
    }

    /** The output that leads to a stage. The main one leads to the leader. */
    static OutputTag<byte[]> to(int stage) {
        return new OutputTag<>(Integer.toString(stage), BYTES);
    }

    static void emit(Frame frame, Output<StreamRecord<byte[]>> output, Environment environment) {
        if (frame.a() == Hosting.LEADER) {
            output.collect(new StreamRecord<>(frame.payload()));
        } else {
            output.collect(to(frame.a()), new StreamRecord<>(frame.payload()));
        }
        environment.getMetricGroup().getIOMetricGroup().getNumRecordsOutCounter().inc(elements(frame.payload()) - 1);
    }

    @Override
    public Integer getKey(byte[] record) {
        return key(record[0]);
    }

    @Override
    public int partition(Integer key, int instances) {
        return KeyGroupRangeAssignment.assignKeyToParallelOperator(key, GROUPS, instances);
    }
}
