package panewise.flink;

import org.apache.flink.runtime.execution.SuppressRestartsException;

/**
 * An error whose message is meant for the user. The submitting program finds the message in Flink's
 * stack traces by the name of this class.
 */
final class Failure extends RuntimeException {
    Failure(String message) {
        super(message);
    }

    /** Returns a failure that a restart would not fix, so that Flink does not restart the job. */
    static RuntimeException fatal(String message) {
        return new SuppressRestartsException(new Failure(message));
    }
}
