package clients

import (
	"bytes"
	"net"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
)

// Only a failing test waits this long.
const patience = 20 * time.Second

// A broker is a server's process. It ends with its test.
type broker struct {
	t       *testing.T
	binary  string
	address string
	flags   []string
	process *exec.Cmd
	log     bytes.Buffer
}

func startBroker(t *testing.T, flags ...string) *broker {
	t.Helper()
	return startProgram(t, "SERVER_BIN", flags...)
}

// startProgram runs the server whose binary this environment variable names.
func startProgram(t *testing.T, variable string, flags ...string) *broker {
	t.Helper()
	binary := os.Getenv(variable)
	if binary == "" {
		t.Fatalf("set %s to the server's binary", variable)
	}
	b := &broker{t: t, binary: binary, address: reserveAddress(t), flags: flags}
	t.Cleanup(func() {
		b.stop()
		if t.Failed() {
			t.Logf("the broker's log:\n%s", &b.log)
		}
	})
	b.start()
	return b
}

func startJetStream(t *testing.T) *broker {
	t.Helper()
	return startBroker(t, "-js", "-sd", t.TempDir())
}

// reserveAddress leaves a port in TIME_WAIT, where the kernel gives it to nobody else but a listener may bind it.
func reserveAddress(t *testing.T) string {
	// A child that another test forks meanwhile would keep the listener open until its exec, and pass for the broker.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	defer listener.Close()
	caller, err := net.Dial("tcp", listener.Addr().String())
	check(t, err)
	defer caller.Close()
	accepted, err := listener.Accept()
	check(t, err)
	check(t, accepted.Close())
	return listener.Addr().String()
}

func (b *broker) start() {
	host, port, err := net.SplitHostPort(b.address)
	check(b.t, err)
	process := exec.Command(b.binary, append([]string{"-a", host, "-p", port}, b.flags...)...)
	// Of two values for one variable, the later wins.
	process.Env = append([]string{"CORELAY_SHARDS=4"}, os.Environ()...)
	process.Stderr = &b.log
	check(b.t, process.Start())
	b.process = process
	eventually(b.t, "the broker listens", func() bool {
		probe, err := net.Dial("tcp", b.address)
		return err == nil && probe.Close() == nil
	})
}

func (b *broker) stop() {
	if b.process != nil {
		_ = b.process.Process.Kill()
		_ = b.process.Wait()
		b.process = nil
	}
}

// crash kills the broker with SIGKILL, starts it again, and waits until conns are back.
func (b *broker) crash(conns ...*nats.Conn) {
	b.t.Helper()
	var oldIDs []string
	for _, conn := range conns {
		oldIDs = append(oldIDs, conn.ConnectedServerId())
	}
	b.stop()
	b.start()
	for index, conn := range conns {
		eventually(b.t, "the client reconnects", func() bool {
			id := conn.ConnectedServerId()
			return id != "" && id != oldIDs[index]
		})
	}
}

// connectForGood makes a connection that comes back promptly after any number of restarts.
func (b *broker) connectForGood(options ...nats.Option) *nats.Conn {
	b.t.Helper()
	return b.connect(append(options, nats.MaxReconnects(-1), nats.ReconnectWait(20*time.Millisecond))...)
}

func (b *broker) connect(options ...nats.Option) *nats.Conn {
	b.t.Helper()
	conn, err := nats.Connect(b.address, append(options, nats.Timeout(patience))...)
	check(b.t, err)
	b.t.Cleanup(conn.Close)
	return conn
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out waiting until %s", what)
		}
	}
}
