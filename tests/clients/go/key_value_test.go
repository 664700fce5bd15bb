// Key-Value buckets, through nats.go's current and older APIs and the nats command.

package clients

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

func failsAs(t *testing.T, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Fatalf("got error %v, want %v", got, want)
	}
}

func startBucket(t *testing.T, config jetstream.KeyValueConfig) (*broker, jetstream.JetStream, jetstream.KeyValue) {
	t.Helper()
	b := startJetStream(t)
	js := jetStream(t, b.connectForGood())
	config.Bucket = "SETTINGS"
	return b, js, must(js.CreateKeyValue(t.Context(), config))(t)
}

// changes renders entries, with "-" for the nil that ends a watcher's initial values.
func changes(entries []jetstream.KeyValueEntry) (lines []string) {
	for _, entry := range entries {
		if entry == nil {
			lines = append(lines, "-")
		} else {
			lines = append(lines, fmt.Sprintf("%d %s %s %s", entry.Revision(), entry.Operation(), entry.Key(), entry.Value()))
		}
	}
	return lines
}

func holds(t *testing.T, kv jetstream.KeyValue, key, value string) {
	t.Helper()
	eventually(t, key+" is "+value, func() bool {
		entry, err := kv.Get(t.Context(), key)
		return err == nil && string(entry.Value()) == value
	})
}

func TestKeysKeepTheirRevisionsAndHistoryThroughACrash(t *testing.T) {
	b, js, kv := startBucket(t, jetstream.KeyValueConfig{History: 3, Compression: true})
	ctx := t.Context()
	equal(t, must(kv.Create(ctx, "colour", []byte("red")))(t), 1)
	_, err := kv.Create(ctx, "colour", []byte("blue"))
	failsAs(t, err, jetstream.ErrKeyExists)
	equal(t, must(kv.Update(ctx, "colour", []byte("green"), 1))(t), 2)
	_, err = kv.Update(ctx, "colour", []byte("stale"), 1)
	failsWithCode(t, err, 10071)
	check(t, kv.Delete(ctx, "colour", jetstream.LastRevision(2)))
	equal(t, must(kv.Create(ctx, "colour", []byte("teal")))(t), 4)
	must(kv.PutString(ctx, "size", "large"))(t)
	check(t, kv.Purge(ctx, "size"))

	b.crash(js.Conn())
	equal(t, changes(must(kv.History(ctx, "colour"))(t)),
		[]string{"2 KeyValuePutOp colour green", "3 KeyValueDeleteOp colour ", "4 KeyValuePutOp colour teal"})
	equal(t, changes(must(kv.History(ctx, "size"))(t)), []string{"6 KeyValuePurgeOp size "})
	equal(t, string(must(kv.GetRevision(ctx, "colour", 2))(t).Value()), "green")
	_, err = kv.Get(ctx, "size")
	failsAs(t, err, jetstream.ErrKeyNotFound)
	equal(t, must(kv.Keys(ctx))(t), []string{"colour"})

	check(t, kv.PurgeDeletes(ctx, jetstream.DeleteMarkersOlderThan(-1)))
	status := must(kv.Status(ctx))(t)
	equal(t, []any{status.Values(), status.History(), status.IsCompressed()}, []any{uint64(3), int64(3), true})
	equal(t, take(t, js.KeyValueStoreNames(ctx).Name(), 1), []string{"SETTINGS"})
	check(t, js.DeleteKeyValue(ctx, "SETTINGS"))
	_, err = js.KeyValue(ctx, "SETTINGS")
	failsAs(t, err, jetstream.ErrBucketNotFound)
}

func TestWatchersGetTheLatestValuesAndThenEachChange(t *testing.T) {
	_, _, kv := startBucket(t, jetstream.KeyValueConfig{History: 5})
	ctx := t.Context()
	for _, pair := range [][2]string{{"a.x", "1"}, {"b.x", "2"}, {"a.x", "3"}, {"c.x", "4"}} {
		must(kv.PutString(ctx, pair[0], pair[1]))(t)
	}
	some := must(kv.WatchFiltered(ctx, []string{"a.*", "c.>"}))(t)
	later := must(kv.WatchAll(ctx, jetstream.UpdatesOnly(), jetstream.MetaOnly()))(t)
	resumed := must(kv.Watch(ctx, "a.*", jetstream.ResumeFromRevision(1)))(t)
	equal(t, changes(take(t, some.Updates(), 3)), []string{"3 KeyValuePutOp a.x 3", "4 KeyValuePutOp c.x 4", "-"})
	equal(t, changes(take(t, resumed.Updates(), 3)), []string{"1 KeyValuePutOp a.x 1", "3 KeyValuePutOp a.x 3", "-"})

	must(kv.PutString(ctx, "b.x", "5"))(t)
	check(t, kv.Purge(ctx, "a.x"))
	equal(t, changes(take(t, some.Updates(), 1)), []string{"6 KeyValuePurgeOp a.x "})
	equal(t, changes(take(t, later.Updates(), 2)), []string{"5 KeyValuePutOp b.x ", "6 KeyValuePurgeOp a.x "})
	keys := take(t, must(kv.ListKeys(ctx))(t).Keys(), 2)
	slices.Sort(keys)
	equal(t, keys, []string{"b.x", "c.x"})
}

func TestALeaseExpiresWithAMarkerAndCanBeTakenAgain(t *testing.T) {
	t.Parallel()
	_, _, kv := startBucket(t, jetstream.KeyValueConfig{LimitMarkerTTL: time.Second})
	watcher := must(kv.WatchAll(t.Context(), jetstream.UpdatesOnly()))(t)
	start := time.Now()
	must(kv.Create(t.Context(), "leader", []byte("one"), jetstream.KeyTTL(time.Second)))(t)
	equal(t, changes(take(t, watcher.Updates(), 2)), []string{"1 KeyValuePutOp leader one", "2 KeyValuePurgeOp leader "})
	notBefore(t, start, time.Second)
	equal(t, must(kv.Create(t.Context(), "leader", []byte("two")))(t), 3)
}

func TestBucketsMirrorSourceAndRepublish(t *testing.T) {
	_, js, kv := startBucket(t, jetstream.KeyValueConfig{RePublish: &jetstream.RePublish{Source: ">", Destination: "out.>"}})
	ctx := t.Context()
	heard := must(js.Conn().SubscribeSync("out.>"))(t)
	must(kv.PutString(ctx, "colour", "red"))(t)
	equal(t, must(heard.NextMsg(patience))(t).Header.Get("Nats-Subject"), "$KV.SETTINGS.colour")

	origin := func() *jetstream.StreamSource { return &jetstream.StreamSource{Name: "SETTINGS"} }
	merged := must(js.CreateKeyValue(ctx, jetstream.KeyValueConfig{Bucket: "ALL", Sources: []*jetstream.StreamSource{origin()}}))(t)
	mirror := must(js.CreateKeyValue(ctx, jetstream.KeyValueConfig{Bucket: "COPY", Mirror: origin()}))(t)
	holds(t, merged, "colour", "red")
	must(mirror.PutString(ctx, "colour", "blue"))(t)
	holds(t, kv, "colour", "blue")
	holds(t, merged, "colour", "blue")
	copied := must(js.Stream(ctx, "KV_COPY"))(t)
	eventually(t, "the mirror has both revisions", func() bool { return state(t, copied).LastSeq == 2 })
}

func TestTheOlderAPIKeepsKeysAndObjects(t *testing.T) {
	js := must(startJetStream(t).connect().JetStream(nats.MaxWait(patience)))(t)
	kv := must(js.CreateKeyValue(&nats.KeyValueConfig{Bucket: "OLD", Storage: nats.MemoryStorage}))(t)
	must(kv.PutString("a", "1"))(t)
	must(kv.PutString("b", "2"))(t)
	check(t, kv.Purge("a"))
	equal(t, must(kv.Keys())(t), []string{"b"})
	equal(t, string(must(kv.Get("b"))(t).Value()), "2")

	objects := must(js.CreateObjectStore(&nats.ObjectStoreConfig{Bucket: "OLD"}))(t)
	must(objects.PutString("note", "first"))(t)
	must(objects.PutString("note", "second"))(t)
	equal(t, must(objects.GetString("note"))(t), "second")
}

func TestCLIKeepsKeys(t *testing.T) {
	b := startJetStream(t)
	shows(t, b.nats("kv add SETTINGS --history 5 --marker-ttl 1m"), `History Kept: 5`)
	b.nats("kv create SETTINGS colour red")
	b.nats("kv update SETTINGS colour green 1")
	b.natsFails("kv update SETTINGS colour stale 1")
	b.nats("kv put SETTINGS size large")
	b.nats("kv purge SETTINGS size --force")
	shows(t, b.nats("kv get SETTINGS colour --raw"), `^green`)
	shows(t, b.nats("kv history SETTINGS colour"), `red .*`, `green .*`)
	equal(t, b.nats("kv ls SETTINGS"), "colour\n")
	b.nats("kv compact SETTINGS --force")
	shows(t, b.nats("kv ls"), `SETTINGS .*`)
	b.nats("kv del SETTINGS --force")
	b.natsFails("kv info SETTINGS")
}
