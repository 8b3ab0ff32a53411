package panewise.cluster;

/**
 * A failure to find, start or run the user's program, with a message that is meant for the user.
 * The exception is checked, because each engine must turn it into an error of that engine.
 */
public final class ProgramException extends Exception {
    private final Kind kind;

    /** What has gone wrong. Only {@link #RECOVERABLE} lets the engine restart the job. */
    public enum Kind {
        /** The program has failed or exited, and a restart may fix that. */
        RECOVERABLE,
        /** The program has reported an error that a restart would not fix. */
        FATAL,
        /** The program does not work on this machine. The engine adds how to send another build. */
        CANNOT_RUN,
        /** The jar holds no program. The engine adds how to write a jar that does. */
        NO_PROGRAM
    }

    public ProgramException(Kind kind, String message) {
        super(message);
        this.kind = kind;
    }

    public Kind kind() {
        return kind;
    }
}
