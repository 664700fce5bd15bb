// Consumers and acks, through the jetstream package.

package clients

import (
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

func createWorker(t *testing.T, stream jetstream.Stream, config jetstream.ConsumerConfig) jetstream.Consumer {
	t.Helper()
	config.Durable = "worker"
	return must(stream.CreateConsumer(t.Context(), config))(t)
}

func pull(t *testing.T, consumer jetstream.Consumer, count int) []jetstream.Msg {
	t.Helper()
	msgs := fetched(consumer.Fetch(count, jetstream.FetchMaxWait(patience)))(t)
	equal(t, len(msgs), count)
	return msgs
}

// ackInto makes a handler that acknowledges each message and passes its payload on.
func ackInto(t *testing.T, payloads chan<- string) jetstream.MessageHandler {
	return func(msg jetstream.Msg) {
		if err := msg.Ack(); err != nil {
			t.Error(err)
		}
		payloads <- string(msg.Data())
	}
}

func TestAConsumerIsCreatedUpdatedListedAndDeleted(t *testing.T) {
	_, js, stream := startOrders(t, jetstream.StreamConfig{})
	ctx := t.Context()
	store(t, js, "orders.new", numbers(3)...)
	store(t, js, "orders.paid", numbers(2)...)
	info := createWorker(t, stream, jetstream.ConsumerConfig{FilterSubject: "orders.new"}).CachedInfo()
	equal(t, info.NumPending, 3)
	equal(t, info.Config.AckWait, 30*time.Second)

	config := info.Config
	config.MaxDeliver = 5
	_, err := stream.CreateConsumer(ctx, config)
	failsWith(t, err, jetstream.ErrConsumerExists)
	equal(t, must(stream.UpdateConsumer(ctx, config))(t).CachedInfo().Config.MaxDeliver, 5)
	_, err = stream.UpdateConsumer(ctx, jetstream.ConsumerConfig{Durable: "absent"})
	failsWith(t, err, jetstream.ErrConsumerDoesNotExist)

	ephemeral := must(stream.CreateConsumer(ctx, jetstream.ConsumerConfig{InactiveThreshold: time.Hour}))(t)
	pending := map[string]uint64{}
	infos := stream.ListConsumers(ctx)
	for info := range infos.Info() {
		pending[info.Name] = info.NumPending
	}
	check(t, infos.Err())
	equal(t, pending, map[string]uint64{"worker": 3, ephemeral.CachedInfo().Name: 5})

	check(t, stream.DeleteConsumer(ctx, "worker"))
	_, err = stream.Consumer(ctx, "worker")
	failsWith(t, err, jetstream.ErrConsumerNotFound)
}

func TestAFetchEndsAtItsCountItsDeadlineOrAtOnce(t *testing.T) {
	_, js, stream := startOrders(t, jetstream.StreamConfig{})
	consumer := createWorker(t, stream, jetstream.ConsumerConfig{FilterSubjects: []string{"orders.new", "orders.paid"}})
	equal(t, len(fetched(consumer.FetchNoWait(5))(t)), 0)
	store(t, js, "orders.paid", "a")
	store(t, js, "orders.other", "skipped")
	store(t, js, "orders.new", "b", "c", "d")

	msgs := pull(t, consumer, 2)
	equal(t, texts(msgs), []string{"a", "b"})
	meta := must(msgs[1].Metadata())(t)
	equal(t, []string{msgs[1].Subject(), meta.Stream, meta.Consumer}, []string{"orders.new", "ORDERS", "worker"})
	equal(t, meta.Sequence, jetstream.SequencePair{Consumer: 2, Stream: 3})
	equal(t, meta.NumPending, 2)
	equal(t, texts(fetched(consumer.FetchNoWait(5))(t)), []string{"c", "d"})
	equal(t, len(fetched(consumer.Fetch(5, jetstream.FetchMaxWait(100*time.Millisecond)))(t)), 0)

	waiting, err := consumer.Fetch(1, jetstream.FetchMaxWait(patience))
	store(t, js, "orders.new", "e")
	equal(t, texts(fetched(waiting, err)(t)), []string{"e"})
}

func TestAFetchByBytesTakesOnlyWhatFits(t *testing.T) {
	_, js, stream := startOrders(t, jetstream.StreamConfig{})
	store(t, js, "orders.new", slices.Repeat([]string{strings.Repeat("x", 1000)}, 5)...)
	consumer := createWorker(t, stream, jetstream.ConsumerConfig{})
	equal(t, len(fetched(consumer.FetchBytes(2500, jetstream.FetchMaxWait(patience)))(t)), 2)
	equal(t, must(pull(t, consumer, 1)[0].Metadata())(t).Sequence, jetstream.SequencePair{Consumer: 3, Stream: 3})
}

func TestHeartbeatsCarryAContinuousPullThroughAnIdleSpell(t *testing.T) {
	t.Parallel()
	for name, buffer := range map[string]jetstream.PullConsumeOpt{
		"messages": jetstream.PullMaxMessages(50),
		"bytes":    jetstream.PullMaxBytes(4096),
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			_, js, stream := startOrders(t, jetstream.StreamConfig{})
			payloads, complaints := make(chan string, 2000), make(chan error, 2000)
			complain := jetstream.ConsumeErrHandler(func(_ jetstream.ConsumeContext, err error) { complaints <- err })
			consumer := createWorker(t, stream, jetstream.ConsumerConfig{})
			defer must(consumer.Consume(ackInto(t, payloads), buffer, jetstream.PullHeartbeat(heartbeat), complain))(t).Stop()
			store(t, js, "orders.new", numbers(1000)...)
			equal(t, take(t, payloads, 1000), numbers(1000))
			time.Sleep(idleSpell)
			store(t, js, "orders.new", "late")
			equal(t, take(t, payloads, 1), []string{"late"})
			equal(t, len(complaints), 0)

			check(t, stream.DeleteConsumer(t.Context(), "worker"))
			failsWith(t, take(t, complaints, 1)[0], jetstream.ErrConsumerDeleted)
		})
	}
}

func TestPushConsumersDeliverInOrderOrShareAmongAGroup(t *testing.T) {
	b, js, stream := startOrders(t, jetstream.StreamConfig{})
	join := func(name string, payloads chan string) {
		member := jetStream(t, b.connect())
		consumer := must(member.PushConsumer(t.Context(), "ORDERS", name))(t)
		t.Cleanup(must(consumer.Consume(ackInto(t, payloads)))(t).Stop)
		check(t, member.Conn().Flush())
	}
	for _, config := range []jetstream.ConsumerConfig{
		{Durable: "alone", DeliverSubject: "to.alone", FlowControl: true, IdleHeartbeat: heartbeat},
		{Durable: "shared", DeliverSubject: "to.shared", DeliverGroup: "workers"},
	} {
		must(stream.CreatePushConsumer(t.Context(), config))(t)
	}
	alone, shared := make(chan string, 600), make(chan string, 600)
	join("alone", alone)
	join("shared", shared)
	join("shared", shared)
	store(t, js, "orders.new", numbers(300)...)
	equal(t, take(t, alone, 300), numbers(300))
	sameSet(t, take(t, shared, 300), numbers(300))
}

func TestAnOrderedConsumerResumesAfterACrash(t *testing.T) {
	t.Parallel()
	b, js, stream := startOrders(t, jetstream.StreamConfig{})
	all, payloads := numbers(200), make(chan string, 400)
	store(t, js, "orders.new", all[:100]...)
	consumer := must(stream.OrderedConsumer(t.Context(), jetstream.OrderedConsumerConfig{}))(t)
	handle := func(msg jetstream.Msg) { payloads <- string(msg.Data()) }
	defer must(consumer.Consume(handle, jetstream.PullHeartbeat(heartbeat)))(t).Stop()
	equal(t, take(t, payloads, 100), all[:100])
	b.crash(js.Conn())
	store(t, js, "orders.new", all[100:]...)
	equal(t, take(t, payloads, 100), all[100:])
}

func TestEachKindOfAckHasItsEffect(t *testing.T) {
	_, js, stream := startOrders(t, jetstream.StreamConfig{})
	consumer := createWorker(t, stream, jetstream.ConsumerConfig{})
	store(t, js, "orders.new", "ack", "term", "nak", "delay")
	terminated := subscribe(t, js.Conn(), "$JS.EVENT.ADVISORY.CONSUMER.MSG_TERMINATED.ORDERS.worker", "")
	msgs := pull(t, consumer, 4)
	check(t, msgs[0].Ack())
	check(t, msgs[1].TermWithReason("unreadable"))
	equal(t, strings.Contains(string(next(t, terminated).Data), `"reason":"unreadable"`), true)

	start, delay := time.Now(), 300*time.Millisecond
	check(t, msgs[2].Nak())
	check(t, msgs[3].NakWithDelay(delay))
	again := pull(t, consumer, 2)
	notBefore(t, start, delay)
	equal(t, texts(again), []string{"nak", "delay"})
	for _, msg := range again {
		equal(t, must(msg.Metadata())(t).NumDelivered, 2)
		check(t, msg.DoubleAck(t.Context()))
	}
	info := must(consumer.Info(t.Context()))(t)
	equal(t, info.NumAckPending, 0)
	equal(t, info.AckFloor.Stream, 4)
}

func TestInProgressRestartsTheAckWait(t *testing.T) {
	t.Parallel()
	const ackWait = 2 * time.Second
	_, js, stream := startOrders(t, jetstream.StreamConfig{})
	consumer := createWorker(t, stream, jetstream.ConsumerConfig{AckWait: ackWait})
	store(t, js, "orders.new", "slow")
	msg := pull(t, consumer, 1)[0]
	time.Sleep(ackWait / 8)
	start := time.Now()
	check(t, msg.InProgress())
	equal(t, texts(pull(t, consumer, 1)), []string{"slow"})
	notBefore(t, start, ackWait)
}

func TestWorkersEmptyAWorkQueue(t *testing.T) {
	b, js, stream := startOrders(t, jetstream.StreamConfig{Retention: jetstream.WorkQueuePolicy})
	createWorker(t, stream, jetstream.ConsumerConfig{})
	_, err := stream.CreateConsumer(t.Context(), jetstream.ConsumerConfig{Durable: "rival", FilterSubject: "orders.new"})
	failsWithCode(t, err, 10100)
	done := make(chan string, 1000)
	for range 4 {
		consumer := must(jetStream(t, b.connect()).Consumer(t.Context(), "ORDERS", "worker"))(t)
		defer must(consumer.Consume(ackInto(t, done), jetstream.PullMaxMessages(10)))(t).Stop()
	}
	store(t, js, "orders.new", numbers(500)...)
	sameSet(t, take(t, done, 500), numbers(500))
	eventually(t, "the queue is empty", func() bool { return state(t, stream).Msgs == 0 })
}

func TestConfirmedWorkSurvivesACrash(t *testing.T) {
	t.Parallel()
	b, js, stream := startOrders(t, jetstream.StreamConfig{Retention: jetstream.WorkQueuePolicy})
	ctx, jobs := t.Context(), numbers(20)
	consumer := createWorker(t, stream, jetstream.ConsumerConfig{AckWait: 2 * time.Second})
	for _, job := range jobs {
		must(js.Publish(ctx, "orders.new", []byte(job), jetstream.WithMsgID(job)))(t)
	}
	for _, msg := range pull(t, consumer, 10)[:5] {
		check(t, msg.DoubleAck(ctx))
	}
	b.crash(js.Conn())

	retry := must(js.Publish(ctx, "orders.new", nil, jetstream.WithMsgID("19")))(t)
	equal(t, *retry, jetstream.PubAck{Stream: "ORDERS", Sequence: 20, Duplicate: true})
	left := map[string]bool{}
	for len(left) < 15 {
		msg := pull(t, consumer, 1)[0]
		left[string(msg.Data())] = true
		check(t, msg.DoubleAck(ctx))
	}
	sameSet(t, slices.Collect(maps.Keys(left)), jobs[5:])
	equal(t, store(t, js, "orders.new", "next")[0].Sequence, 21)
}
