// Streams and publishing, through the jetstream package.

package clients

import (
	"fmt"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

func TestAStreamIsCreatedUpdatedAndDeleted(t *testing.T) {
	js, ctx := jetStream(t, startJetStream(t).connect()), t.Context()
	config := jetstream.StreamConfig{Name: "ORDERS", Subjects: []string{"orders.>"}, Metadata: map[string]string{"team": "shop"}}
	info := must(js.CreateOrUpdateStream(ctx, config))(t).CachedInfo()
	equal(t, info.Config.Storage, jetstream.FileStorage)
	equal(t, info.Config.Duplicates, 2*time.Minute)
	equal(t, info.Config.Metadata["team"], "shop")
	equal(t, must(js.CreateStream(ctx, config))(t).CachedInfo().Created, info.Created)

	config.MaxMsgs = 2
	_, err := js.CreateStream(ctx, config)
	failsWith(t, err, jetstream.ErrStreamNameAlreadyInUse)
	_, err = js.CreateStream(ctx, jetstream.StreamConfig{Name: "OVERLAP", Subjects: []string{"orders.new"}})
	failsWithCode(t, err, 10065)
	store(t, js, "orders.new", numbers(5)...)
	equal(t, state(t, must(js.UpdateStream(ctx, config))(t)).FirstSeq, 4)
	equal(t, must(js.StreamNameBySubject(ctx, "orders.new"))(t), "ORDERS")
	equal(t, must(js.AccountInfo(ctx))(t).Streams, 1)

	check(t, js.DeleteStream(ctx, "ORDERS"))
	_, err = js.Stream(ctx, "ORDERS")
	failsWith(t, err, jetstream.ErrStreamNotFound)
	_, err = js.Publish(ctx, "orders.new", nil, jetstream.WithRetryAttempts(0))
	failsWith(t, err, jetstream.ErrNoStreamResponse)
}

func TestStreamsAreListedAcrossPages(t *testing.T) {
	js, ctx := jetStream(t, startJetStream(t).connect()), t.Context()
	var created, named, listed []string
	for number := range 260 { // A page of STREAM.LIST holds 256.
		created = append(created, fmt.Sprintf("S%03d", number))
		must(js.CreateStream(ctx, jetstream.StreamConfig{Name: created[number], Storage: jetstream.MemoryStorage}))(t)
	}
	names := js.StreamNames(ctx)
	for name := range names.Name() {
		named = append(named, name)
	}
	check(t, names.Err())
	equal(t, named, created)
	infos := js.ListStreams(ctx)
	for info := range infos.Info() {
		listed = append(listed, info.Config.Name)
	}
	check(t, infos.Err())
	equal(t, listed, created)
}

func TestPublishesAreAcknowledgedInOrder(t *testing.T) {
	for _, storage := range []jetstream.StorageType{jetstream.FileStorage, jetstream.MemoryStorage} {
		t.Run(storage.String(), func(t *testing.T) {
			_, js, stream := startOrders(t, jetstream.StreamConfig{Storage: storage})
			ack := must(js.Publish(t.Context(), "orders.new", []byte("first")))(t)
			equal(t, *ack, jetstream.PubAck{Stream: "ORDERS", Sequence: 1})
			for index, ack := range store(t, js, "orders.paid", numbers(5000)...) {
				equal(t, ack.Sequence, uint64(index+2))
			}
			info := must(stream.Info(t.Context(), jetstream.WithSubjectFilter(">")))(t)
			equal(t, info.State.Subjects, map[string]uint64{"orders.new": 1, "orders.paid": 5000})
		})
	}
}

func TestDuplicatesAndFailedGuardsStoreNothing(t *testing.T) {
	_, js, stream := startOrders(t, jetstream.StreamConfig{})
	send := func(subject string, options ...jetstream.PublishOpt) (*jetstream.PubAck, error) {
		return js.Publish(t.Context(), subject, nil, options...)
	}
	must(send("orders.a", jetstream.WithMsgID("a"), jetstream.WithExpectLastSequence(0)))(t)
	must(send("orders.b", jetstream.WithMsgID("b"), jetstream.WithExpectLastSequencePerSubject(0)))(t)
	retry := must(send("orders.a", jetstream.WithMsgID("a")))(t)
	equal(t, *retry, jetstream.PubAck{Stream: "ORDERS", Sequence: 1, Duplicate: true})
	for _, guard := range []struct {
		wrong, right jetstream.PublishOpt
		code         int
	}{
		{jetstream.WithExpectLastMsgID("a"), jetstream.WithExpectLastMsgID("b"), 10070},
		{jetstream.WithExpectLastSequence(2), jetstream.WithExpectLastSequence(3), 10071},
		{jetstream.WithExpectLastSequencePerSubject(1), jetstream.WithExpectLastSequencePerSubject(4), 10071},
		{jetstream.WithExpectStream("OTHER"), jetstream.WithExpectStream("ORDERS"), 10060},
	} {
		_, err := send("orders.a", guard.wrong)
		failsWithCode(t, err, guard.code)
		must(send("orders.a", guard.right))(t)
	}
	equal(t, state(t, stream).LastSeq, 6)
}

func TestStoredMessagesAreReadAndDeleted(t *testing.T) {
	// The library uses direct get wherever the stream allows it.
	for _, direct := range []bool{false, true} {
		t.Run(fmt.Sprint("direct=", direct), func(t *testing.T) {
			_, js, stream := startOrders(t, jetstream.StreamConfig{AllowDirect: direct})
			ctx := t.Context()
			tagged := nats.Msg{Subject: "orders.a", Header: nats.Header{"Tag": {"x", "y"}}, Data: []byte("first")}
			must(js.PublishMsg(ctx, &tagged))(t)
			store(t, js, "orders.b", "second", "third")

			msg := must(stream.GetMsg(ctx, 1))(t)
			equal(t, []any{msg.Subject, msg.Sequence, string(msg.Data)}, []any{"orders.a", uint64(1), "first"})
			equal(t, msg.Header.Values("Tag"), []string{"x", "y"})
			equal(t, msg.Time.Equal(state(t, stream).FirstTime), true)
			equal(t, must(stream.GetMsg(ctx, 1, jetstream.WithGetMsgSubject("orders.b")))(t).Sequence, 2)
			equal(t, string(must(stream.GetLastMsgForSubject(ctx, "orders.b"))(t).Data), "third")

			check(t, stream.DeleteMsg(ctx, 3))
			equal(t, string(must(stream.GetLastMsgForSubject(ctx, "orders.b"))(t).Data), "second")
			check(t, stream.SecureDeleteMsg(ctx, 1))
			_, err := stream.GetMsg(ctx, 1)
			failsWith(t, err, jetstream.ErrMsgNotFound)
			equal(t, state(t, stream).Msgs, 1)
		})
	}
}

func TestAPurgeTakesASubjectASequenceOrACountToKeep(t *testing.T) {
	_, js, stream := startOrders(t, jetstream.StreamConfig{})
	store(t, js, "orders.a", numbers(10)...)
	store(t, js, "orders.b", numbers(5)...)
	left := func(options ...jetstream.StreamPurgeOpt) [2]uint64 {
		check(t, stream.Purge(t.Context(), options...))
		after := state(t, stream)
		return [2]uint64{after.Msgs, after.FirstSeq}
	}
	equal(t, left(jetstream.WithPurgeSubject("orders.b")), [2]uint64{10, 1})
	equal(t, left(jetstream.WithPurgeSequence(4)), [2]uint64{7, 4})
	equal(t, left(jetstream.WithPurgeKeep(2)), [2]uint64{2, 9})
	equal(t, left(), [2]uint64{0, 16})
}
