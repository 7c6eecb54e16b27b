// Command addons is the lab's add-ons, each as small as its official library allows. The first argument names one.
package main

import (
	"log"
	"net"
	"os"

	"google.golang.org/grpc"
)

// The name of the storage driver and of the resource driver, and the prefix of the device's.
const driverName = "lab.example.test"

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// serve answers on a socket in the background. It replaces one that an earlier boot has left.
func serve(server *grpc.Server, socket string) {
	check(os.RemoveAll(socket))
	listener := must(net.Listen("unix", socket))
	go server.Serve(listener)
}

func main() {
	switch os.Args[1] {
	case "storage":
		runStorage()
	case "device":
		runDevice()
	case "claims":
		runClaims()
	case "operator":
		runOperator(os.Args[2], len(os.Args) > 3 && os.Args[3] == "elect")
	case "caller":
		runCaller(os.Args[2], os.Args[3])
	case "registry":
		runRegistry(os.Args[2], os.Args[3])
	default:
		log.Fatalf("no add-on is called %q", os.Args[1])
	}
}
