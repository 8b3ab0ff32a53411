package panewise.flink;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;

import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import org.apache.flink.streaming.runtime.tasks.StreamTaskActionExecutor;
import org.apache.flink.streaming.runtime.tasks.mailbox.MailboxExecutorImpl;
import org.apache.flink.streaming.runtime.tasks.mailbox.TaskMailboxImpl;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.Timeout;
import panewise.cluster.Frame;

/** Tests of the {@link Inbox}, with an open mailbox and with the closed one of an ending task. */
@Timeout(60)
class InboxTest {
    private final List<Frame.Tag> handled = new ArrayList<>();

    /** Returns an inbox whose output always has room. Its mailbox is closed if {@code isEnding}. */
    private Inbox newInbox(boolean isEnding) {
        TaskMailboxImpl mailbox = new TaskMailboxImpl();
        if (isEnding) {
            mailbox.quiesce();
        }
        return new Inbox(new MailboxExecutorImpl(mailbox, 0, StreamTaskActionExecutor.IMMEDIATE),
                () -> CompletableFuture.completedFuture(null), frame -> handled.add(frame.tag()));
    }

    @Test
    void aReplyComesAfterTheFramesBeforeItEvenToATaskThatIsEnding() throws Exception {
        for (boolean isEnding : new boolean[] {false, true}) {
            Inbox inbox = newInbox(isEnding);
            CompletableFuture<byte[]> reply = inbox.expectReply(7);
            inbox.put(new Frame(Frame.Tag.GAUGE, 0, 0, Frame.EMPTY));
            inbox.put(new Frame(Frame.Tag.DONE, 7, 0, new byte[] {1}));
            assertArrayEquals(new byte[] {1}, inbox.await(reply));
        }
        assertEquals(List.of(Frame.Tag.GAUGE, Frame.Tag.GAUGE), handled);
    }

    @Test
    void aChildThatHasFailedEndsTheWait() {
        for (boolean isEnding : new boolean[] {false, true}) {
            Inbox inbox = newInbox(isEnding);
            inbox.fail(new Failure("the child has exited"));
            Failure failure = assertThrows(Failure.class, () -> inbox.await(inbox.expectReply(1)));
            assertEquals("the child has exited", failure.getMessage());
        }
    }
}
