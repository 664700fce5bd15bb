package clients

import (
	"errors"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

const (
	heartbeat = time.Second
	// A client gives up on a consumer after two heartbeats' worth of silence.
	idleSpell = heartbeat * 5 / 2
	// How much earlier than the test's clock the broker's may say that a delay is over.
	clockSlack = 50 * time.Millisecond
)

// must unwraps a call's result: must(call())(t).
func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		check(t, err)
		return value
	}
}

func failsWithCode(t *testing.T, got error, want int) {
	t.Helper()
	var current *jetstream.APIError
	var older *nats.APIError
	switch {
	case errors.As(got, &current):
		equal(t, int(current.ErrorCode), want)
	case errors.As(got, &older):
		equal(t, int(older.ErrorCode), want)
	default:
		t.Fatalf("got error %v, want the API's error %d", got, want)
	}
}

func notBefore(t *testing.T, start time.Time, delay time.Duration) {
	t.Helper()
	if elapsed := time.Since(start); elapsed < delay-clockSlack {
		t.Fatalf("happened after %v, want %v or later", elapsed, delay)
	}
}

func take[T any](t *testing.T, source <-chan T, count int) (values []T) {
	t.Helper()
	for len(values) < count {
		select {
		case value := <-source:
			values = append(values, value)
		case <-time.After(patience):
			t.Fatalf("only %d of %d arrived", len(values), count)
		}
	}
	return values
}

func jetStream(t *testing.T, conn *nats.Conn) jetstream.JetStream {
	t.Helper()
	return must(jetstream.New(conn, jetstream.WithDefaultTimeout(patience)))(t)
}

// createOrders makes the stream ORDERS on orders.>, with the rest of its settings from config.
func createOrders(t *testing.T, js jetstream.JetStream, config jetstream.StreamConfig) jetstream.Stream {
	t.Helper()
	config.Name, config.Subjects = "ORDERS", []string{"orders.>"}
	return must(js.CreateStream(t.Context(), config))(t)
}

// startOrders starts a broker with the stream ORDERS.
func startOrders(t *testing.T, config jetstream.StreamConfig) (*broker, jetstream.JetStream, jetstream.Stream) {
	t.Helper()
	b := startJetStream(t)
	js := jetStream(t, b.connectForGood())
	return b, js, createOrders(t, js, config)
}

// store publishes without waiting in between, and returns the acks.
func store(t *testing.T, js jetstream.JetStream, subject string, payloads ...string) (acks []*jetstream.PubAck) {
	t.Helper()
	var futures []jetstream.PubAckFuture
	for _, payload := range payloads {
		futures = append(futures, must(js.PublishAsync(subject, []byte(payload), jetstream.WithStallWait(patience)))(t))
	}
	for _, future := range futures {
		select {
		case ack := <-future.Ok():
			acks = append(acks, ack)
		case err := <-future.Err():
			t.Fatal(err)
		case <-time.After(patience):
			t.Fatalf("only %d of %d publishes were acknowledged", len(acks), len(futures))
		}
	}
	return acks
}

func state(t *testing.T, stream jetstream.Stream) jetstream.StreamState {
	t.Helper()
	return must(stream.Info(t.Context()))(t).State
}

// fetched waits for the end of a batch: fetched(consumer.Fetch(1))(t).
func fetched(batch jetstream.MessageBatch, err error) func(*testing.T) []jetstream.Msg {
	return func(t *testing.T) (msgs []jetstream.Msg) {
		t.Helper()
		check(t, err)
		for msg := range batch.Messages() {
			msgs = append(msgs, msg)
		}
		check(t, batch.Error())
		return msgs
	}
}

func texts(msgs []jetstream.Msg) (payloads []string) {
	for _, msg := range msgs {
		payloads = append(payloads, string(msg.Data()))
	}
	return payloads
}
