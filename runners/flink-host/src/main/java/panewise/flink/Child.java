package panewise.flink;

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
import org.apache.flink.util.FileUtils;
import org.apache.flink.util.IOUtils;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * A process of the user's program, with two sockets. Frames on the second never wait behind input. The process ends by
 * itself when they close, so it cannot outlive this one.
 */
final class Child implements AutoCloseable {
    private static final Logger LOG = LoggerFactory.getLogger(Child.class);
    private static final int LAST_LINES = 20;
    private static final int LONGEST_LINE = 1000;
    private static final long START_MINUTES = 5;

    private final Deque<String> lastLines = new ArrayDeque<>();
    private final Object controlLock = new Object();
    private Process process;
    private Thread logger;
    private SocketChannel data;
    private SocketChannel control;
    private Runnable release = () -> { };

    /** Starts the program in the jar. Its standard output is shown here only if {@code prints}. */
    static Child ofBundle(Path temporary, boolean prints) throws IOException, InterruptedException {
        Path folder = Bundle.unpack(temporary);
        List<String> command = new ArrayList<>(Bundle.list("arguments"));
        command.add(0, folder.resolve("program").toString());
        ProcessBuilder builder = new ProcessBuilder(command).directory(new File(Bundle.map("settings").get("folder")));
        builder.environment().put("PANEWISE_WORKER_MANIFEST", folder.resolve("manifest").toString());
        Child child = new Child();
        child.release = Bundle::release;
        return child.start(builder.redirectOutput(prints ? Redirect.INHERIT : Redirect.DISCARD));
    }

    static Thread daemon(String name, Runnable work) {
        Thread thread = new Thread(work, "panewise-" + name);
        thread.setDaemon(true);
        thread.start();
        return thread;
    }

    Child start(ProcessBuilder builder) throws IOException, InterruptedException {
        Path folder = Files.createTempDirectory("panewise");
        try (ServerSocketChannel server = ServerSocketChannel.open(StandardProtocolFamily.UNIX)) {
            server.bind(UnixDomainSocketAddress.of(folder.resolve("socket"))).configureBlocking(false);
            builder.environment().put("PANEWISE_WORKER_SOCKET", folder.resolve("socket").toString());
            builder.environment().put("PANEWISE_WORKER_PARENT", Long.toString(ProcessHandle.current().pid()));
            // This folder is about to go, so a relative path then fails, and leads nowhere unexpected.
            if (builder.directory() == null || !builder.directory().isDirectory()) {
                builder.directory(folder.toFile());
            }
            try {
                process = builder.start();
            } catch (IOException error) {
                throw unfit(error.getMessage());
            }
            process.getOutputStream().close();
            logger = daemon("errors", this::log);
            data = accept(server);
            control = accept(server);
            return this;
        } finally {
            FileUtils.deleteDirectoryQuietly(folder.toFile());
            if (control == null) {
                close();
            }
        }
    }

    private SocketChannel accept(ServerSocketChannel server) throws IOException, InterruptedException {
        long deadline = System.nanoTime() + TimeUnit.MINUTES.toNanos(START_MINUTES);
        while (System.nanoTime() < deadline) {
            SocketChannel socket = server.accept();
            if (socket != null) {
                return socket;
            } else if (process.waitFor(2, TimeUnit.MILLISECONDS)) {
                if (process.exitValue() == 128 + 9) {
                    throw new Failure("a worker " + ending());
                }
                throw unfit("before it ran the pipeline, it " + ending());
            }
        }
        throw unfit("it has not run the pipeline within " + START_MINUTES + " minutes");
    }

    private static RuntimeException unfit(String cause) {
        String machine = System.getProperty("os.name") + " on " + System.getProperty("os.arch");
        return Failure.fatal("the program cannot run on the cluster, which has " + machine + ": " + cause
                + "\n  help: build it for that system and its libraries and name that build with --flink-binary; it"
                + " must reach the same `run` there, from its arguments alone");
    }

    private void log() {
        try (BufferedReader lines = process.errorReader(StandardCharsets.UTF_8)) {
            for (String line = lines.readLine(); line != null; line = lines.readLine()) {
                LOG.info("{}", line);
                synchronized (lastLines) {
                    lastLines.addLast(line.substring(0, Math.min(line.length(), LONGEST_LINE)));
                    if (lastLines.size() > LAST_LINES) {
                        lastLines.removeFirst();
                    }
                }
            }
        } catch (IOException error) {
            LOG.debug("The rest of a worker's standard error is lost", error);
        }
    }

    private String ending() throws InterruptedException {
        String how = process.waitFor(5, TimeUnit.SECONDS) ? "ended with status " + process.exitValue() : "hung up";
        logger.join(1000);
        synchronized (lastLines) {
            return lastLines.isEmpty() ? how : how + ", and said:\n" + String.join("\n", lastLines);
        }
    }

    /** The next frame. If the process has failed or ended, it throws the reason. */
    Frame read() throws InterruptedException {
        Frame frame;
        try {
            frame = Frame.read(data);
        } catch (IOException error) {
            throw new Failure("a worker " + ending()
                    + "\n  help: status 137 is a kill, as for lack of memory; see --memory-limit");
        }
        if (frame.tag() == Frame.Tag.FAIL) {
            throw frame.a() == 1 ? Failure.fatal(frame.text()) : new Failure(frame.text());
        }
        return frame;
    }

    /** Blocks while the process takes no input. */
    void write(Frame frame) {
        write(frame, data);
    }

    void signal(Frame frame) {
        synchronized (controlLock) {
            write(frame, control);
        }
    }

    private static void write(Frame frame, SocketChannel socket) {
        try {
            frame.write(socket);
        } catch (IOException error) {
            // The reader then learns why.
            IOUtils.closeQuietly(socket::shutdownOutput);
        }
    }

    /** Gives it a moment to tidy up, and then kills it with all that it has started. */
    @Override
    public void close() {
        List<ProcessHandle> others = process == null ? List.of() : process.descendants().toList();
        IOUtils.closeAllQuietly(control, data);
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
            others.forEach(ProcessHandle::destroyForcibly);
            release.run();
        }
    }
}
