// Clusters, through nats.go and the nats command. NATS_SERVER names the nats-server that joins a mixed one.

package clients

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/nats-io/nats.go"
)

var clusterNames = []string{"north", "east", "south"}

// startCluster runs a server for each variable that names a binary. The first is the seed of the others.
func startCluster(t *testing.T, config string, variables ...string) []*broker {
	t.Helper()
	file := filepath.Join(t.TempDir(), "server.conf")
	check(t, os.WriteFile(file, []byte(config), 0o600))
	var brokers []*broker
	seed := "nats://" + reserveAddress(t)
	for index, variable := range variables {
		flags := []string{"-c", file, "--name", clusterNames[index], "--cluster_name", "C", "--routes", seed}
		listen := seed
		if index > 0 {
			listen = "nats://" + reserveAddress(t)
		}
		brokers = append(brokers, startProgram(t, variable, append(flags, "--cluster", listen)...))
	}
	return brokers
}

func answers(conn *nats.Conn, subject string) bool {
	reply, err := conn.Request(subject, nil, patience/20)
	return err == nil && string(reply.Data) == subject
}

func answerWithSubject(t *testing.T, conn *nats.Conn, subject string) {
	t.Helper()
	must(conn.Subscribe(subject, func(request *nats.Msg) { _ = request.Respond([]byte(subject)) }))(t)
}

func TestAClientFindsTheOtherServersAndCarriesOnWhenItsOwnIsKilled(t *testing.T) {
	brokers := startCluster(t, "", "SERVER_BIN", "SERVER_BIN", "SERVER_BIN")
	roamer := brokers[0].connectForGood()
	answerWithSubject(t, roamer, "roamer")
	eventually(t, "the client knows all servers", func() bool { return len(roamer.Servers()) == 3 })
	east, south := brokers[1].connect(), brokers[2].connect()
	answerWithSubject(t, east, "east")
	answerWithSubject(t, south, "south")
	eventually(t, "the other two have met", func() bool { return answers(east, "south") })

	brokers[0].stop()
	eventually(t, "the client has moved", func() bool {
		name := roamer.ConnectedServerName()
		return name == "east" || name == "south"
	})
	eventually(t, "its requests are answered", func() bool { return answers(roamer, "east") && answers(roamer, "south") })
	eventually(t, "its subscription is back", func() bool { return answers(east, "roamer") && answers(south, "roamer") })
}

func TestCLIShowsEveryServerOfAMixedCluster(t *testing.T) {
	const config = `
system_account: OPS
accounts {
  OPS { users: [{user: admin, password: pw}] }
  APP { users: [{user: app, password: pw}] }
}
`
	const admin = "--user admin --password pw "
	brokers := startCluster(t, config, "SERVER_BIN", "NATS_SERVER", "SERVER_BIN")
	for index, b := range brokers {
		b.connect(nats.UserInfo("app", "pw"), nats.Name("app-"+clusterNames[index]))
	}
	for _, b := range brokers[:2] {
		operator := b.connect(nats.UserInfo("admin", "pw"))
		for _, other := range brokers {
			ping := "$SYS.REQ.SERVER." + other.connect(nats.UserInfo("app", "pw")).ConnectedServerId() + ".VARZ"
			eventually(t, "the system account spans the cluster", func() bool {
				_, err := operator.Request(ping, nil, patience/20)
				return err == nil
			})
		}
		list, pings := b.nats(admin+"server ls 3"), b.nats(admin+"server ping 3")
		report := b.nats(admin + "server report connections 3")
		for _, name := range clusterNames {
			shows(t, list, `│ `+name+` +│ C .*`)
			shows(t, pings, `^`+name+` +rtt=.*`)
			shows(t, report, `│ app-`+name+` +│ `+name+` .*│ APP .*`)
		}
	}
}
