// JetStream through the older API, nc.JetStream().

package clients

import (
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
)

func jetStreamContext(t *testing.T, conn *nats.Conn) nats.JetStreamContext {
	t.Helper()
	return must(conn.JetStream(nats.MaxWait(patience)))(t)
}

// addOrders makes the stream ORDERS on orders.>, with the rest of its settings from config.
func addOrders(t *testing.T, conn *nats.Conn, config nats.StreamConfig) nats.JetStreamContext {
	t.Helper()
	js := jetStreamContext(t, conn)
	config.Name, config.Subjects = "ORDERS", []string{"orders.>"}
	must(js.AddStream(&config))(t)
	return js
}

// addMessages publishes to orders.new without waiting in between, and returns the last sequence.
func addMessages(t *testing.T, js nats.JetStreamContext, payloads ...string) (last uint64) {
	t.Helper()
	var futures []nats.PubAckFuture
	for _, payload := range payloads {
		futures = append(futures, must(js.PublishAsync("orders.new", []byte(payload)))(t))
	}
	for _, future := range futures {
		last = take(t, future.Ok(), 1)[0].Sequence
	}
	return last
}

func payloadsOf(msgs []*nats.Msg) (payloads []string) {
	for _, msg := range msgs {
		payloads = append(payloads, string(msg.Data))
	}
	return payloads
}

func nextMessages(t *testing.T, sub *nats.Subscription, count int) (msgs []*nats.Msg) {
	t.Helper()
	for range count {
		msgs = append(msgs, next(t, sub))
	}
	return msgs
}

func TestContextManagesStreamsAndConsumers(t *testing.T) {
	js := addOrders(t, startJetStream(t).connect(), nats.StreamConfig{})
	must(js.AddStream(&nats.StreamConfig{Name: "AUDIT", Storage: nats.MemoryStorage}))(t)
	config := must(js.StreamInfo("ORDERS"))(t).Config
	config.MaxMsgs = 7
	_, err := js.AddStream(&config)
	failsWith(t, err, nats.ErrStreamNameAlreadyInUse)
	equal(t, must(js.UpdateStream(&config))(t).Config.MaxMsgs, 7)
	equal(t, take(t, js.StreamNames(), 2), []string{"AUDIT", "ORDERS"})
	equal(t, take(t, js.Streams(), 2)[1].Config.MaxMsgs, 7)

	consumer := nats.ConsumerConfig{Durable: "worker", AckPolicy: nats.AckExplicitPolicy}
	must(js.AddConsumer("ORDERS", &consumer))(t)
	consumer.MaxDeliver = 3
	equal(t, must(js.UpdateConsumer("ORDERS", &consumer))(t).Config.MaxDeliver, 3)
	equal(t, take(t, js.ConsumerNames("ORDERS"), 1), []string{"worker"})
	account := must(js.AccountInfo())(t)
	equal(t, []int{account.Streams, account.Consumers}, []int{2, 1})

	check(t, js.DeleteConsumer("ORDERS", "worker"))
	_, err = js.ConsumerInfo("ORDERS", "worker")
	failsWith(t, err, nats.ErrConsumerNotFound)
	check(t, js.DeleteStream("ORDERS"))
	_, err = js.StreamInfo("ORDERS")
	failsWith(t, err, nats.ErrStreamNotFound)
}

func TestContextPublishesWithIdsAndGuards(t *testing.T) {
	js := addOrders(t, startJetStream(t).connect(), nats.StreamConfig{})
	equal(t, *must(js.Publish("orders.a", nil, nats.MsgId("a")))(t), nats.PubAck{Stream: "ORDERS", Sequence: 1})
	equal(t, addMessages(t, js, numbers(1000)...), 1001)
	equal(t, *must(js.Publish("orders.a", nil, nats.MsgId("a")))(t), nats.PubAck{Stream: "ORDERS", Sequence: 1, Duplicate: true})
	_, err := js.Publish("orders.a", nil, nats.ExpectLastSequence(1))
	failsWithCode(t, err, 10071)
	refused := must(js.PublishAsync("orders.a", nil, nats.ExpectStream("OTHER")))(t)
	failsWithCode(t, take(t, refused.Err(), 1)[0], 10060)
	equal(t, must(js.Publish("orders.a", nil, nats.ExpectLastSequencePerSubject(1)))(t).Sequence, 1002)
}

func TestContextReadsDeletesAndPurges(t *testing.T) {
	js := addOrders(t, startJetStream(t).connect(), nats.StreamConfig{AllowDirect: true})
	addMessages(t, js, numbers(10)...)
	check(t, js.DeleteMsg("ORDERS", 2))
	check(t, js.SecureDeleteMsg("ORDERS", 10))
	for _, options := range [][]nats.JSOpt{nil, {nats.DirectGet()}} {
		equal(t, string(must(js.GetMsg("ORDERS", 3, options...))(t).Data), "2")
		equal(t, must(js.GetLastMsg("ORDERS", "orders.new", options...))(t).Sequence, 9)
		_, err := js.GetMsg("ORDERS", 2, options...)
		failsWith(t, err, nats.ErrMsgNotFound)
	}
	check(t, js.PurgeStream("ORDERS", &nats.StreamPurgeRequest{Keep: 3}))
	equal(t, must(js.StreamInfo("ORDERS"))(t).State.FirstSeq, 7)
}

func TestContextFetchesByCountAndByBytes(t *testing.T) {
	t.Parallel()
	js := addOrders(t, startJetStream(t).connect(), nats.StreamConfig{})
	sub := must(js.PullSubscribe("orders.new", "worker"))(t)
	// Without heartbeats, this would end earlier with ErrNoHeartbeat.
	_, err := sub.Fetch(5, nats.MaxWait(idleSpell), nats.PullHeartbeat(heartbeat))
	failsWith(t, err, nats.ErrTimeout)
	addMessages(t, js, numbers(5)...)
	equal(t, payloadsOf(must(sub.Fetch(3))(t)), []string{"0", "1", "2"})
	equal(t, payloadsOf(take(t, must(sub.FetchBatch(2))(t).Messages(), 2)), []string{"3", "4"})
	addMessages(t, js, slices.Repeat([]string{strings.Repeat("x", 1000)}, 5)...)
	equal(t, len(must(sub.Fetch(5, nats.PullMaxBytes(2500)))(t)), 2)
}

func TestContextPushesABacklogUnderFlowControl(t *testing.T) {
	js := addOrders(t, startJetStream(t).connect(), nats.StreamConfig{})
	var backlog []string
	for _, number := range numbers(500) {
		backlog = append(backlog, number+strings.Repeat(" ", 16<<10))
	}
	addMessages(t, js, backlog...)
	sub := must(js.SubscribeSync("orders.>", nats.EnableFlowControl(), nats.IdleHeartbeat(heartbeat), nats.AckAll()))(t)
	msgs := nextMessages(t, sub, len(backlog))
	equal(t, slices.Equal(payloadsOf(msgs), backlog), true)
	check(t, msgs[499].AckSync())
	info := must(sub.ConsumerInfo())(t)
	equal(t, []any{info.PushBound, info.NumAckPending}, []any{true, 0})
	check(t, sub.Unsubscribe())
	equal(t, must(js.StreamInfo("ORDERS"))(t).State.Consumers, 0)
}

func TestContextQueueSubscribersEmptyAWorkQueue(t *testing.T) {
	b := startJetStream(t)
	js := addOrders(t, b.connect(), nats.StreamConfig{Retention: nats.WorkQueuePolicy})
	done := make(chan string, 1000)
	for range 4 {
		worker := jetStreamContext(t, b.connect())
		// The library acknowledges when the handler returns.
		must(worker.QueueSubscribe("orders.new", "workers", func(msg *nats.Msg) { done <- string(msg.Data) }))(t)
	}
	addMessages(t, js, numbers(500)...)
	sameSet(t, take(t, done, 500), numbers(500))
	eventually(t, "the queue is empty", func() bool { return must(js.StreamInfo("ORDERS"))(t).State.Msgs == 0 })
}

func TestContextSendsEachKindOfAck(t *testing.T) {
	js := addOrders(t, startJetStream(t).connect(), nats.StreamConfig{})
	addMessages(t, js, "ack", "term", "nak", "delay", "slow")
	sub := must(js.SubscribeSync("orders.new", nats.Durable("worker")))(t)
	msgs := nextMessages(t, sub, 5)
	start, delay := time.Now(), 300*time.Millisecond
	check(t, msgs[0].Ack())
	check(t, msgs[1].Term())
	check(t, msgs[2].Nak())
	check(t, msgs[3].NakWithDelay(delay))
	check(t, msgs[4].InProgress(nats.AckWait(patience))) // With a wait, it is confirmed.
	again := nextMessages(t, sub, 2)
	notBefore(t, start, delay)
	equal(t, payloadsOf(again), []string{"nak", "delay"})
	for _, msg := range again {
		check(t, msg.AckSync())
	}
	info := must(sub.ConsumerInfo())(t)
	equal(t, info.NumAckPending, 1)
	equal(t, info.AckFloor.Stream, 4)
}

func TestContextOrderedConsumerResumesAfterACrash(t *testing.T) {
	t.Parallel()
	b := startJetStream(t)
	// The library reports the consumer's silence before it replaces it.
	conn := b.connectForGood(nats.ErrorHandler(func(*nats.Conn, *nats.Subscription, error) {}))
	js, all := addOrders(t, conn, nats.StreamConfig{}), numbers(200)
	addMessages(t, js, all[:100]...)
	sub := must(js.SubscribeSync("orders.>", nats.OrderedConsumer(), nats.IdleHeartbeat(heartbeat)))(t)
	equal(t, payloadsOf(nextMessages(t, sub, 100)), all[:100])
	b.crash(conn)
	addMessages(t, js, all[100:]...)
	equal(t, payloadsOf(nextMessages(t, sub, 100)), all[100:])
}

func TestContextDurablePushResumesAfterACrash(t *testing.T) {
	t.Parallel()
	b := startJetStream(t)
	conn := b.connectForGood()
	js, jobs := addOrders(t, conn, nats.StreamConfig{Retention: nats.WorkQueuePolicy}), numbers(20)
	addMessages(t, js, jobs[:10]...)
	sub := must(js.SubscribeSync("orders.new", nats.Durable("worker"), nats.AckWait(2*time.Second)))(t)
	for _, msg := range nextMessages(t, sub, 10)[:5] {
		check(t, msg.AckSync())
	}
	b.crash(conn)
	equal(t, addMessages(t, js, jobs[10:]...), 20)
	left := map[string]bool{}
	for len(left) < 15 {
		msg := next(t, sub)
		left[string(msg.Data)] = true
		check(t, msg.AckSync())
	}
	sameSet(t, slices.Collect(maps.Keys(left)), jobs[5:])
}
