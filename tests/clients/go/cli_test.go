// Streams and consumers through the nats command, which NATS_CLI names.

package clients

import (
	"context"
	"io"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/creack/pty"
)

// command prepares nats with these space-separated arguments.
func (b *broker) command(arguments string) *exec.Cmd {
	b.t.Helper()
	binary := os.Getenv("NATS_CLI")
	if binary == "" {
		b.t.Fatal("set NATS_CLI to the nats command's binary")
	}
	ctx, cancel := context.WithTimeout(b.t.Context(), 2*patience)
	b.t.Cleanup(cancel)
	flags := []string{"--server", b.address, "--timeout", patience.String()}
	command := exec.CommandContext(ctx, binary, append(flags, strings.Fields(arguments)...)...)
	// The user's own contexts and NATS_* variables would bring other servers, proxies and credentials.
	command.Env = []string{"HOME=" + b.t.TempDir(), "TERM=dumb"}
	return command
}

func (b *broker) nats(arguments string) string {
	b.t.Helper()
	output, err := b.command(arguments).CombinedOutput()
	if err != nil {
		b.t.Fatalf("nats %s: %v\n%s", arguments, err, output)
	}
	return string(output)
}

func (b *broker) natsFails(arguments string) string {
	b.t.Helper()
	command := b.command(arguments)
	output, _ := command.CombinedOutput()
	if code := command.ProcessState.ExitCode(); code != 1 {
		b.t.Fatalf("nats %s: got status %d, want 1\n%s", arguments, code, output)
	}
	return string(output)
}

// natsInTerminal runs a command that refuses to write to a pipe.
func (b *broker) natsInTerminal(arguments string) string {
	b.t.Helper()
	command := b.command(arguments)
	terminal := must(pty.Start(command))(b.t)
	defer terminal.Close()
	output, _ := io.ReadAll(terminal) // A terminal's output ends with EIO.
	if err := command.Wait(); err != nil {
		b.t.Fatalf("nats %s: %v\n%s", arguments, err, output)
	}
	return strings.ReplaceAll(string(output), "\r\n", "\n")
}

// shows checks that each pattern matches up to the end of some line.
func shows(t *testing.T, output string, patterns ...string) {
	t.Helper()
	for _, pattern := range patterns {
		if !regexp.MustCompile("(?m)" + pattern + "$").MatchString(output) {
			t.Fatalf("no %q in:\n%s", pattern, output)
		}
	}
}

func TestCLIAddsListsDescribesAndPurgesAStream(t *testing.T) {
	b := startJetStream(t)
	shows(t, b.nats("stream ls"), "No Streams defined")
	shows(t, b.nats("stream add ORDERS --subjects orders.> --defaults"),
		"Stream ORDERS was created", "Storage: File", "Duplicate Window: 2m0s", "Direct Get: true", "Messages: 0")
	shows(t, b.natsFails("stream add OTHER --subjects orders.new --defaults"), `\(10065\)`)
	shows(t, b.nats("pub --jetstream orders.paid first"), "Stored in Stream: ORDERS Sequence: 1")
	store(t, jetStream(t, b.connect()), "orders.new", numbers(9)...)

	shows(t, b.nats("stream ls"), `│ ORDERS .*│ 10 +│.*`)
	equal(t, b.nats("stream ls --names"), "ORDERS\n")
	shows(t, b.nats("stream info ORDERS"),
		"Subjects: orders.>", " Messages: 10", "Last Sequence: 10 @ .*", "Number of Subjects: 2")
	shows(t, b.nats("stream purge ORDERS --force --subject orders.new --keep 2"), " Messages: 3", "Deleted Messages: 7")
	shows(t, b.nats("stream purge ORDERS --force"), " Messages: 0", "First Sequence: 11")
}

func TestCLIViewsAStreamWithoutConsumingIt(t *testing.T) {
	// The command reads the first through a consumer of its own, and the second by direct get.
	for _, retention := range []string{"limits", "work"} {
		t.Run(retention, func(t *testing.T) {
			b := startJetStream(t)
			b.nats("stream add ORDERS --subjects orders.> --defaults --retention " + retention)
			js := jetStream(t, b.connect())
			store(t, js, "orders.new", "first", "second")
			store(t, js, "orders.paid", "third")
			shows(t, b.natsInTerminal("stream view ORDERS"),
				`(?s)Subject: orders.new.*\nfirst\n.*\nsecond\n.*Subject: orders.paid.*\nthird\n.*end of data`)
			shows(t, b.natsInTerminal("stream view ORDERS --raw --id 2"), `\Asecond\nthird`)
			after := state(t, must(js.Stream(t.Context(), "ORDERS"))(t))
			equal(t, after.Msgs, 3)
			equal(t, after.Consumers, 0)
		})
	}
}

func TestCLIAddsReadsAndDescribesAConsumer(t *testing.T) {
	b := startJetStream(t)
	b.nats("stream add ORDERS --subjects orders.> --defaults")
	js := jetStream(t, b.connect())
	store(t, js, "orders.new", "first", "second", "third", "fourth")
	shows(t, b.nats("consumer add ORDERS worker --pull --defaults"),
		"Pull Mode: true", "Ack Policy: Explicit", "Unprocessed Messages: 4")

	shows(t, b.nats("consumer next ORDERS worker"),
		"subj: orders.new / tries: 1 / cons seq: 1 / str seq: 1 / pending: 3", "^first", "Acknowledged message")
	equal(t, b.nats("consumer next ORDERS worker --raw --count 2"), "second\nthird\n")
	shows(t, b.nats("consumer next ORDERS worker --no-ack"), "^fourth")
	shows(t, b.nats("consumer info ORDERS worker"),
		"Acknowledgment Floor: Consumer sequence: 3 Stream sequence: 3 .*",
		"Outstanding Acks: 1 out of maximum 1,000", "Unprocessed Messages: 0")

	shows(t, b.nats("consumer add ORDERS pushed --target to.pushed --defaults"), "Delivery Subject: to.pushed")
	shows(t, b.nats("consumer info ORDERS pushed"), "Active Interest: No interest")
	equal(t, must(js.PushConsumer(t.Context(), "ORDERS", "pushed"))(t).CachedInfo().NumPending, 4)
}
