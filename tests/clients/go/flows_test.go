// Package clients runs the flows of real applications through nats.go.
package clients

import (
	"bytes"
	"errors"
	"reflect"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
)

func equal[T any](t *testing.T, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("got %v, want %v", got, want)
	}
}

func failsWith(t *testing.T, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Fatalf("got error %v, want %v", got, want)
	}
}

// subscribe joins a queue group, or none if queue is empty, and waits until the broker knows.
func subscribe(t *testing.T, conn *nats.Conn, subject, queue string) *nats.Subscription {
	t.Helper()
	sub, err := conn.QueueSubscribeSync(subject, queue)
	check(t, err)
	check(t, conn.Flush())
	return sub
}

func next(t *testing.T, sub *nats.Subscription) *nats.Msg {
	t.Helper()
	msg, err := sub.NextMsg(patience)
	check(t, err)
	return msg
}

// received takes the payloads of all that was published, and flushed, before the call.
func received(t *testing.T, conn *nats.Conn, sub *nats.Subscription) (payloads []string) {
	t.Helper()
	check(t, conn.Flush())
	count, _, err := sub.Pending()
	check(t, err)
	for range count {
		payloads = append(payloads, string(next(t, sub).Data))
	}
	return payloads
}

// serve answers each request on subject with prefix and the request's payload.
func serve(t *testing.T, conn *nats.Conn, subject, prefix string) {
	t.Helper()
	_, err := conn.Subscribe(subject, func(msg *nats.Msg) {
		if err := msg.Respond(append([]byte(prefix), msg.Data...)); err != nil {
			t.Error(err)
		}
	})
	check(t, err)
	check(t, conn.Flush())
}

func publish(t *testing.T, conn *nats.Conn, subject string, payloads ...string) {
	t.Helper()
	for _, payload := range payloads {
		check(t, conn.Publish(subject, []byte(payload)))
	}
	check(t, conn.Flush())
}

func numbers(count int) (texts []string) {
	for number := range count {
		texts = append(texts, strconv.Itoa(number))
	}
	return texts
}

func sameSet(t *testing.T, got, want []string) {
	t.Helper()
	if !slices.Equal(slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(want))) {
		t.Fatalf("got %d messages, want each of %d once", len(got), len(want))
	}
}

func TestWildcardsSelectSubjects(t *testing.T) {
	b := startBroker(t)
	publisher, listener := b.connect(), b.connect()
	star, tail := subscribe(t, listener, "orders.*", ""), subscribe(t, listener, "orders.>", "")
	for _, subject := range []string{"orders", "orders.new", "orders.eu.new", "other.new"} {
		publish(t, publisher, subject, subject)
	}
	equal(t, received(t, listener, star), []string{"orders.new"})
	equal(t, received(t, listener, tail), []string{"orders.new", "orders.eu.new"})
}

func TestHeadersArriveWithTheirRepeats(t *testing.T) {
	b := startBroker(t)
	sub := subscribe(t, b.connect(), "a", "")
	header := nats.Header{"Trace-Id": {"7"}, "via": {"one", "two"}}
	check(t, b.connect().PublishMsg(&nats.Msg{Subject: "a", Header: header, Data: []byte("body")}))
	msg := next(t, sub)
	equal(t, msg.Header, header)
	equal(t, string(msg.Data), "body")
}

func TestConcurrentRequestsGetTheirOwnAnswers(t *testing.T) {
	b := startBroker(t)
	serve(t, b.connect(), "greet", "hello ")
	var requests sync.WaitGroup
	// The old style makes a subscription for each request; the default shares one.
	for _, conn := range []*nats.Conn{b.connect(), b.connect(nats.UseOldRequestStyle())} {
		for _, number := range numbers(200) {
			requests.Go(func() {
				reply, err := conn.Request("greet", []byte(number), patience)
				if err != nil || string(reply.Data) != "hello "+number {
					t.Errorf("request %s: %v, %v", number, reply, err)
				}
			})
		}
	}
	requests.Wait()
}

func TestARequestNobodyHearsFailsAtOnce(t *testing.T) {
	_, err := startBroker(t).connect().Request("help", nil, patience)
	failsWith(t, err, nats.ErrNoResponders)
}

func TestAScatteredRequestGathersEveryAnswer(t *testing.T) {
	b := startBroker(t)
	for _, name := range numbers(5) {
		serve(t, b.connect(), "census", name)
	}
	conn := b.connect()
	answers := subscribe(t, conn, conn.NewInbox(), "")
	check(t, conn.PublishRequest("census", answers.Subject, nil))
	var gathered []string
	for range 5 {
		gathered = append(gathered, string(next(t, answers).Data))
	}
	sameSet(t, gathered, numbers(5))
}

func TestAQueueGroupSharesTheWork(t *testing.T) {
	b := startBroker(t)
	members := map[*nats.Conn]*nats.Subscription{}
	for range 4 {
		conn := b.connect()
		members[conn] = subscribe(t, conn, "jobs", "workers")
	}
	publish(t, b.connect(), "jobs", numbers(1000)...)
	var done []string
	for conn, sub := range members {
		share := received(t, conn, sub)
		if len(share) == 0 {
			t.Error("a member got no work")
		}
		done = append(done, share...)
	}
	sameSet(t, done, numbers(1000))
}

func TestAutoUnsubscribeEndsTheSubscriptionAtTheBroker(t *testing.T) {
	b := startBroker(t)
	publisher, listener := b.connect(), b.connect()
	sub := subscribe(t, listener, "a", "")
	check(t, sub.AutoUnsubscribe(3))
	check(t, listener.Flush())
	publish(t, publisher, "a", numbers(10)...)
	equal(t, received(t, listener, sub), numbers(3))
	// The library hides extra messages from the subscription, but still counts them.
	equal(t, listener.Stats().InMsgs, 3)
}

func TestWorkersThatDrainUnderLoadLoseNothing(t *testing.T) {
	b := startBroker(t)
	jobs := numbers(40_000)
	finished := make(chan string, 2*len(jobs))
	var workers []*nats.Conn
	for range 4 {
		conn := b.connect()
		_, err := conn.QueueSubscribe("jobs", "workers", func(msg *nats.Msg) { finished <- string(msg.Data) })
		check(t, err)
		check(t, conn.Flush())
		workers = append(workers, conn)
	}
	publisher := b.connect()
	for index, job := range jobs {
		check(t, publisher.Publish("jobs", []byte(job)))
		if index > 0 && index%10_000 == 0 {
			check(t, workers[index/10_000].Drain())
		}
	}
	for _, conn := range workers[1:] {
		eventually(t, "a drain ends", conn.IsClosed)
	}
	var done []string
	for timeout := time.After(patience); len(done) < len(jobs); {
		select {
		case job := <-finished:
			done = append(done, job)
		case <-timeout:
			t.Fatalf("only %d of %d jobs were done", len(done), len(jobs))
		}
	}
	sameSet(t, done, jobs)
}

func TestPayloadsMayReachTheAdvertisedMaximum(t *testing.T) {
	b := startBroker(t)
	publisher, sub := b.connect(), subscribe(t, b.connect(), "a", "")
	equal(t, publisher.MaxPayload(), 1<<20)
	payload := bytes.Repeat([]byte("\r\nPING\x00\xff"), 1<<17)
	failsWith(t, publisher.Publish("a", append(payload, 0)), nats.ErrMaxPayload)
	check(t, publisher.Publish("a", payload))
	equal(t, bytes.Equal(next(t, sub).Data, payload), true)
}

func TestTheLibraryLearnsAboutTheBroker(t *testing.T) {
	conn := startBroker(t).connect()
	rtt, err := conn.RTT()
	check(t, err)
	equal(t, rtt > 0, true)
	equal(t, conn.HeadersSupported(), true)
	id, err := conn.GetClientID()
	check(t, err)
	equal(t, id > 0, true)
	ip, err := conn.GetClientIP()
	check(t, err)
	equal(t, ip.String(), "127.0.0.1")
}

func TestASubscriptionAndBufferedPublishesOutliveARestart(t *testing.T) {
	b := startBroker(t)
	conn := b.connectForGood()
	sub := subscribe(t, conn, "a", "")
	firstID := conn.ConnectedServerId()
	b.stop()
	eventually(t, "the client notices", conn.IsReconnecting)
	check(t, conn.Publish("a", []byte("meanwhile")))
	b.start()
	equal(t, string(next(t, sub).Data), "meanwhile")
	publish(t, b.connect(), "a", "again")
	equal(t, string(next(t, sub).Data), "again")
	equal(t, conn.ConnectedServerId() != firstID, true)
}

func TestNoEchoHidesOnlyAClientsOwnMessages(t *testing.T) {
	b := startBroker(t)
	quiet, other := b.connect(nats.NoEcho()), b.connect()
	own, others := subscribe(t, quiet, "room", ""), subscribe(t, other, "room", "")
	publish(t, quiet, "room", "mine")
	publish(t, other, "room", "theirs")
	equal(t, received(t, quiet, own), []string{"theirs"})
	equal(t, received(t, other, others), []string{"mine", "theirs"})
}
