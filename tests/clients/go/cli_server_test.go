// The nats command's view of the server, through the system account.

package clients

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/nats-io/nats.go"
)

const operatedConfig = `
server_name: north
system_account: OPS
accounts {
  OPS { users: [{user: admin, password: pw}] }
  APP { users: [{user: app, password: pw}], jetstream: enabled }
}
`

func TestCLIDescribesTheServerItsConnectionsAndAnAccount(t *testing.T) {
	config := filepath.Join(t.TempDir(), "server.conf")
	check(t, os.WriteFile(config, []byte(operatedConfig), 0o600))
	b := startBroker(t, "-c", config, "-js", "-sd", t.TempDir())
	defer must(nats.Connect(b.address, nats.UserInfo("app", "pw"), nats.Name("billing")))(t).Close()
	const admin, app = "--user admin --password pw ", "--user app --password pw "

	shows(t, b.nats(admin+"server info north"), "Server information for north .*", "Version: 2.15.1")
	shows(t, b.nats(admin+"server ls 1"), `│ north .*`)
	shows(t, b.nats(admin+"server report connections 1"), `│ billing .*│ APP .*`)
	shows(t, b.nats(app+"account info"), "User: app", "Account: APP.*", "Streams: 0 of Unlimited")
}
