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

/** A factory that creates an operator by calling a serializable function. */
class OperatorFactory extends AbstractStreamOperatorFactory<byte[]>
        implements OneInputStreamOperatorFactory<byte[], byte[]> {
    private final Class<? extends StreamOperator<byte[]>> operatorClass;
    private final Constructor constructor;

    /** The function that creates the operator on a TaskManager. */
    interface Constructor extends Function<StreamOperatorParameters<byte[]>, StreamOperator<byte[]>>, Serializable {
    }

    OperatorFactory(Class<? extends StreamOperator<byte[]>> operatorClass, Constructor constructor) {
        this.operatorClass = operatorClass;
        this.constructor = constructor;
    }

    @Override
    @SuppressWarnings("unchecked")
    public <T extends StreamOperator<byte[]>> T createStreamOperator(StreamOperatorParameters<byte[]> parameters) {
        return (T) constructor.apply(parameters);
    }

    @Override
    public Class<? extends StreamOperator<byte[]>> getStreamOperatorClass(ClassLoader loader) {
        return operatorClass;
    }

    /** The factory of the {@link LeaderOperator}, whose coordinator is the {@link Relay}. */
    static final class ForLeader extends OperatorFactory implements CoordinatedOperatorFactory<byte[]> {
        ForLeader(byte[] jobLayout) {
            super(LeaderOperator.class, parameters -> new LeaderOperator(parameters, jobLayout));
        }

        @Override
        public OperatorCoordinator.Provider getCoordinatorProvider(String name, OperatorID id) {
            return new Relay.RelayProvider(id);
        }
    }
}
