// Object stores, through nats.go and the nats command.

package clients

import (
	"bytes"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	"github.com/nats-io/nats.go/jetstream"
)

func noise(size int) []byte {
	data := make([]byte, size)
	rand.NewChaCha8([32]byte{}).Read(data)
	return data
}

func TestObjectsAreReplacedLinkedAndSealed(t *testing.T) {
	b := startJetStream(t)
	js, ctx := jetStream(t, b.connectForGood()), t.Context()
	files := must(js.CreateObjectStore(ctx, jetstream.ObjectStoreConfig{Bucket: "FILES"}))(t)
	watcher := must(files.Watch(ctx, jetstream.UpdatesOnly()))(t)
	large := noise(5<<20 + 1)
	must(files.PutString(ctx, "report.pdf", "a draft"))(t)
	equal(t, take(t, watcher.Updates(), 1)[0].Size, 7)
	check(t, watcher.Stop())
	info := must(files.PutBytes(ctx, "report.pdf", large))(t)
	must(files.PutBytes(ctx, "empty", nil))(t)
	must(files.PutString(ctx, "gone", "soon"))(t)
	check(t, files.Delete(ctx, "gone"))
	check(t, files.UpdateMeta(ctx, "empty", jetstream.ObjectMeta{Name: "nothing"}))
	must(files.AddLink(ctx, "latest", info))(t)

	b.crash(js.Conn())
	equal(t, bytes.Equal(must(files.GetBytes(ctx, "latest"))(t), large), true)
	equal(t, must(files.GetString(ctx, "nothing"))(t), "")
	_, err := files.GetBytes(ctx, "gone")
	failsAs(t, err, jetstream.ErrObjectNotFound)
	equal(t, len(must(files.List(ctx))(t)), 3)
	// The chunks of one object, and the descriptions of four.
	equal(t, state(t, must(js.Stream(ctx, "OBJ_FILES"))(t)).Msgs, uint64(info.Chunks)+4)

	check(t, files.Seal(ctx))
	equal(t, must(files.Status(ctx))(t).Sealed(), true)
	failsWithCode(t, files.Delete(ctx, "report.pdf"), 10109)
	equal(t, len(must(files.GetBytes(ctx, "report.pdf"))(t)), len(large))
}

func TestCLIKeepsObjects(t *testing.T) {
	b, folder, data := startJetStream(t), t.TempDir(), noise(300_000)
	in, out := filepath.Join(folder, "in.bin"), filepath.Join(folder, "out.bin")
	check(t, os.WriteFile(in, data, 0o600))
	b.nats("object add FILES --compress")
	shows(t, b.nats("object put FILES "+in+" --name data --no-progress --force"), `Chunks: 3`)
	shows(t, b.nats("object ls FILES"), `data .*293 KiB .*`)
	b.nats("object get FILES data --no-progress --output " + out)
	equal(t, bytes.Equal(must(os.ReadFile(out))(t), data), true)
	b.nats("object seal FILES --force")
	shows(t, b.nats("object info FILES"), `Sealed: true`)
	b.natsFails("object del FILES data --force")
	b.nats("object del FILES --force")
}
