package panewise.flink;

import java.io.Serializable;
import java.util.function.Function;
import org.apache.flink.runtime.jobgraph.OperatorID;
import org.apache.flink.runtime.operators.coordination.OperatorCoordinator;
import org.apache.flink.streaming.api.operators.AbstractStreamOperatorFactory;
import org.apache.flink.streaming.api.operators.CoordinatedOperatorFactory;
import org.apache.flink.streaming.api.operators.OneInputStreamOperatorFactory;
import org.apache.flink.streaming.api.operators.StreamOperator;
import org.apache.flink.streaming.api.operators.StreamOperatorParameters;

/** Makes an operator by calling a function. */
class Factory extends AbstractStreamOperatorFactory<byte[]> implements OneInputStreamOperatorFactory<byte[], byte[]> {
    private final Class<? extends StreamOperator<byte[]>> type;
    private final Maker maker;

    interface Maker extends Function<StreamOperatorParameters<byte[]>, StreamOperator<byte[]>>, Serializable {
    }

    Factory(Class<? extends StreamOperator<byte[]>> type, Maker maker) {
        this.type = type;
        this.maker = maker;
    }

    @Override
    @SuppressWarnings("unchecked")
    public <T extends StreamOperator<byte[]>> T createStreamOperator(StreamOperatorParameters<byte[]> parameters) {
        return (T) maker.apply(parameters);
    }

    @Override
    public Class<? extends StreamOperator<byte[]>> getStreamOperatorClass(ClassLoader loader) {
        return type;
    }

    /** That of the leader, which has the post office. */
    static final class Coordinated extends Factory implements CoordinatedOperatorFactory<byte[]> {
        Coordinated(byte[] plan) {
            super(Leader.class, parameters -> new Leader(parameters, plan));
        }

        @Override
        public OperatorCoordinator.Provider getCoordinatorProvider(String name, OperatorID id) {
            return new PostOffice.Opening(id);
        }
    }
}
