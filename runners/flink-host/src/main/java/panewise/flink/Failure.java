package panewise.flink;

import org.apache.flink.runtime.execution.SuppressRestartsException;

/** An error whose message is meant for the user. The submitting program finds it by this class's name. */
final class Failure extends RuntimeException {
    Failure(String message) {
        super(message);
    }

    /** One that a restart would not mend. */
    static RuntimeException fatal(String message) {
        return new SuppressRestartsException(new Failure(message));
    }
}
