package panewise.cluster;

import java.io.BufferedReader;
import java.io.File;
import java.io.IOException;
import java.lang.ProcessBuilder.Redirect;
import java.net.StandardProtocolFamily;
import java.net.UnixDomainSocketAddress;
import java.nio.channels.ServerSocketChannel;
import java.nio.channels.SocketChannel;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Deque;
import java.util.List;
import java.util.concurrent.TimeUnit;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;
import panewise.cluster.ProgramException.Kind;

/**
 * A process that runs the user's program in one of three roles. The <em>planner</em> describes the
 * job's stages and exits. A <em>worker</em> runs one instance of a stage. The <em>leader</em>
 * starts the workers and commits the sinks. The <em>engine</em> is the cluster system that owns
 * this JVM.
 *
 * <p>The child has two sockets. The <em>data socket</em> carries its input and all that it sends.
 * The <em>control socket</em> carries the frames that must not wait behind input. The child exits
 * when the sockets close, so it cannot outlive this JVM.
 */
public final class ChildProcess implements AutoCloseable {
    private static final Logger LOG = LoggerFactory.getLogger(ChildProcess.class);
    /** The number of lines of standard error that an error message quotes. */
    private static final int MAX_STDERR_LINES = 20;
    /** The length at which a quoted line is cut off. */
    private static final int MAX_LINE_LENGTH = 1000;
    /** The time that the child has to connect each socket. */
    private static final long CONNECT_TIMEOUT_MINUTES = 5;
    /** The exit status of a process that SIGKILL has ended. */
    private static final int KILLED_STATUS = 128 + 9;

    /** The last lines of the child's standard error. */
    private final Deque<String> stderrTail = new ArrayDeque<>();
    /** The lock that keeps several threads from writing to the control socket at once. */
    private final Object controlLock = new Object();
    private Process process;
    private Thread stderrLogger;
    private SocketChannel dataSocket;
    private SocketChannel controlSocket;
    /** The action that releases the program's files when the child is closed. */
    private Runnable releaseFiles = () -> { };

    /**
     * Starts the program that is in the job's jar. The child's standard output goes to this JVM's
     * if {@code inheritsStdout}, and is otherwise discarded.
     */
    public static ChildProcess startFromJar(Path temporaryDirectory, boolean inheritsStdout)
            throws IOException, InterruptedException, ProgramException {
        Path unpacked = JobJar.unpack(temporaryDirectory);
        List<String> command = new ArrayList<>();
        command.add(unpacked.resolve("program").toString());
        command.addAll(JobJar.readList("arguments"));
        ProcessBuilder builder = new ProcessBuilder(command);
        // The setting "folder" is the working directory of the program that submitted the job.
        builder.directory(new File(JobJar.readMap("settings").get("folder")));
        builder.environment().put("PANEWISE_WORKER_MANIFEST", unpacked.resolve("manifest").toString());
        builder.redirectOutput(inheritsStdout ? Redirect.INHERIT : Redirect.DISCARD);
        ChildProcess child = new ChildProcess();
        child.releaseFiles = JobJar::release;
        child.start(builder);
        return child;
    }

    /** Starts a thread that does not keep the JVM alive. */
    public static Thread startDaemonThread(String name, Runnable work) {
        Thread thread = new Thread(work, "panewise-" + name);
        thread.setDaemon(true);
        thread.start();
        return thread;
    }

    /** Starts the process, and waits until it has connected both sockets. Closes it on failure. */
    void start(ProcessBuilder builder) throws IOException, InterruptedException, ProgramException {
        Path socketDirectory = Files.createTempDirectory("panewise");
        Path socketPath = socketDirectory.resolve("socket");
        try (ServerSocketChannel server = ServerSocketChannel.open(StandardProtocolFamily.UNIX)) {
            server.bind(UnixDomainSocketAddress.of(socketPath));
            server.configureBlocking(false);
            builder.environment().put("PANEWISE_WORKER_SOCKET", socketPath.toString());
            builder.environment().put("PANEWISE_WORKER_PARENT", Long.toString(ProcessHandle.current().pid()));
            // This machine may lack the submitter's working directory. The child then starts in a
            // directory that is about to be deleted, so that any relative path fails.
            if (builder.directory() == null || !builder.directory().isDirectory()) {
                builder.directory(socketDirectory.toFile());
            }
            try {
                process = builder.start();
            } catch (IOException error) {
                throw cannotRun(error.getMessage());
            }
            process.getOutputStream().close();
            stderrLogger = startDaemonThread("errors", this::logStderr);
            dataSocket = accept(server);
            controlSocket = accept(server);
        } finally {
            Cleanup.deleteDirectoryQuietly(socketDirectory);
            boolean isConnected = controlSocket != null;
            if (!isConnected) {
                close();
            }
        }
    }

    /** Waits for the child's next connection. Fails if the child exits or takes too long. */
    private SocketChannel accept(ServerSocketChannel server)
            throws IOException, InterruptedException, ProgramException {
        long deadline = System.nanoTime() + TimeUnit.MINUTES.toNanos(CONNECT_TIMEOUT_MINUTES);
        while (System.nanoTime() < deadline) {
            SocketChannel socket = server.accept();
            if (socket != null) {
                return socket;
            }
            boolean hasExited = process.waitFor(2, TimeUnit.MILLISECONDS);
            if (hasExited) {
                // A kill is not the program's fault, so the engine may restart the job.
                if (process.exitValue() == KILLED_STATUS) {
                    throw new ProgramException(Kind.RECOVERABLE, "a worker " + describeExit());
                }
                throw cannotRun("before it ran the pipeline, it " + describeExit());
            }
        }
        throw cannotRun("it has not run the pipeline within " + CONNECT_TIMEOUT_MINUTES + " minutes");
    }

    /** Returns the fatal error for a program that does not work on this machine. */
    private static ProgramException cannotRun(String cause) {
        String machine = System.getProperty("os.name") + " on " + System.getProperty("os.arch");
        return new ProgramException(Kind.CANNOT_RUN,
                "the program cannot run on the cluster, which has " + machine + ": " + cause);
    }

    /** Copies the child's standard error to the log until it closes, and keeps the last lines. */
    private void logStderr() {
        try (BufferedReader lines = process.errorReader(StandardCharsets.UTF_8)) {
            for (String line = lines.readLine(); line != null; line = lines.readLine()) {
                LOG.info("{}", line);
                synchronized (stderrTail) {
                    stderrTail.addLast(line.substring(0, Math.min(line.length(), MAX_LINE_LENGTH)));
                    if (stderrTail.size() > MAX_STDERR_LINES) {
                        stderrTail.removeFirst();
                    }
                }
            }
        } catch (IOException error) {
            LOG.debug("The rest of a worker's standard error is lost", error);
        }
    }

    /** Returns the end of a sentence that says how the child exited and what it last printed. */
    private String describeExit() throws InterruptedException {
        boolean hasExited = process.waitFor(5, TimeUnit.SECONDS);
        String exit = hasExited ? "ended with status " + process.exitValue() : "closed its connection";
        stderrLogger.join(1000);
        synchronized (stderrTail) {
            return stderrTail.isEmpty() ? exit : exit + ", and said:\n" + String.join("\n", stderrTail);
        }
    }

    /** Returns the child's next frame. Throws the reason if the child has failed or exited. */
    public Frame read() throws InterruptedException, ProgramException {
        Frame frame;
        try {
            frame = Frame.read(dataSocket);
        } catch (IOException error) {
            throw new ProgramException(Kind.RECOVERABLE, "a worker " + describeExit()
                    + "\n  help: status 137 means that the process"
                    + " was killed, often for lack of memory; see --memory-limit");
        }
        if (frame.tag() == Frame.Tag.FAIL) {
            throw new ProgramException(frame.isFatal() ? Kind.FATAL : Kind.RECOVERABLE, frame.text());
        }
        return frame;
    }

    /** Writes a frame to the data socket. Blocks while the child takes no input. */
    public void writeData(Frame frame) {
        write(frame, dataSocket);
    }

    /** Writes a frame to the control socket. Any thread may call this method. */
    public void writeControl(Frame frame) {
        synchronized (controlLock) {
            write(frame, controlSocket);
        }
    }

    private static void write(Frame frame, SocketChannel socket) {
        try {
            frame.write(socket);
        } catch (IOException error) {
            // The thread that calls read() finds out why the child has gone, and reports that.
            Cleanup.closeQuietly(socket::shutdownOutput);
        }
    }

    /** Gives the child a second to exit, and then kills the child and all its descendants. */
    @Override
    public void close() {
        List<ProcessHandle> descendants = process == null ? List.of() : process.descendants().toList();
        Cleanup.closeQuietly(controlSocket);
        Cleanup.closeQuietly(dataSocket);
        try {
            if (process != null) {
                process.waitFor(1, TimeUnit.SECONDS);
            }
        } catch (InterruptedException cancelled) {
            Thread.currentThread().interrupt();
        } finally {
            if (process != null) {
                process.destroyForcibly();
            }
            for (ProcessHandle descendant : descendants) {
                descendant.destroyForcibly();
            }
            releaseFiles.run();
        }
    }
}
