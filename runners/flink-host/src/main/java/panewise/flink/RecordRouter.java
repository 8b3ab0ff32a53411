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
import panewise.cluster.Frame;

/**
 * Routes each record to one instance of a stage. A record is a batch of elements, or a message to
 * or from the <em>leader</em>, which is the process that starts the stages and commits the sinks.
 *
 * <pre>
 * record = a key group that the receiver owns (1 byte), number of elements (4 bytes), opaque bytes
 * </pre>
 *
 * <p>Flink routes by key and not by key group, so each key group is represented by one integer key
 * that Flink assigns to that group.
 */
final class RecordRouter implements KeySelector<byte[], Integer>, Partitioner<Integer> {
    /** The number of Panewise's key groups, which is also each stage's maximum parallelism. */
    static final int KEY_GROUPS = 128;
    /** The type of every record, and of the values in Flink's state. */
    static final TypeInformation<byte[]> BYTES = PrimitiveArrayTypeInfo.BYTE_PRIMITIVE_ARRAY_TYPE_INFO;
    private static final int KEY_GROUP_OFFSET = 0;
    private static final int ELEMENT_COUNT_OFFSET = 1;
    /** The key that represents each key group. Savepoints store state under these keys. */
    private static final int[] KEY_OF_GROUP = IntStream.range(0, KEY_GROUPS).map(RecordRouter::findKey).toArray();

    /** Returns the lowest key, counting from 0, that Flink assigns to a key group. */
    private static int findKey(int keyGroup) {
        int key = 0;
        while (KeyGroupRangeAssignment.assignToKeyGroup(key, KEY_GROUPS) != keyGroup) {
            key++;
        }
        return key;
    }

    /** Returns the key that represents a key group. */
    static Integer keyOf(int keyGroup) {
        return KEY_OF_GROUP[keyGroup];
    }

    /** Returns the number of elements in a record. */
    static int elementCount(byte[] record) {
        return ByteBuffer.wrap(record).getInt(ELEMENT_COUNT_OFFSET);
    }

    /** Returns the side output that leads to a stage. The main output leads to the leader. */
    static OutputTag<byte[]> outputTo(int stage) {
        return new OutputTag<>(Integer.toString(stage), BYTES);
    }

    /**
     * Emits the record in a child process's frame to the frame's destination, and counts its
     * elements.
     */
    static void emit(Frame frame, Output<StreamRecord<byte[]>> output, Environment environment) {
        byte[] record = frame.payload();
        if (frame.destination() == Frame.LEADER) {
            output.collect(new StreamRecord<>(record));
        } else {
            output.collect(outputTo(frame.destination()), new StreamRecord<>(record));
        }
        // The record is a batch of elements. Flink has counted one, so this adds the others.
        environment.getMetricGroup().getIOMetricGroup().getNumRecordsOutCounter().inc(elementCount(record) - 1);
    }

    @Override
    public Integer getKey(byte[] record) {
        return keyOf(record[KEY_GROUP_OFFSET]);
    }

    /** Returns the instance that {@code keyBy} would choose, for a stage without keyed state. */
    @Override
    public int partition(Integer key, int instances) {
        return KeyGroupRangeAssignment.assignKeyToParallelOperator(key, KEY_GROUPS, instances);
    }
}
