package panewise.flink;

import org.apache.flink.runtime.execution.SuppressRestartsException;
import panewise.cluster.ProgramException;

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

    /** Converts an error of the user's program, and adds the help that names Flink's options. */
    static RuntimeException from(ProgramException error) {
        String message = error.getMessage();
        return switch (error.kind()) {
            case RECOVERABLE -> new Failure(message);
            case FATAL -> fatal(message);
            case CANNOT_RUN -> fatal(message
                    + "\n  help: build the program for that system and its libraries, and pass that build with"
                    + " --flink-binary; given only its arguments, the program must reach the same `run` there");
            case NO_PROGRAM -> fatal(message + "\n  help: write a job's jar with --runner flink --flink-jar FILE");
        };
    }
}
