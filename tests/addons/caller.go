package main

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"os"
	"time"
)

// Shorter than the resolver's timeout, so that a query which is lost counts as a failure.
const callLimit = 3 * time.Second

// call looks a name up and fetches a page from it, each over a socket of its own.
func call(name string) string {
	ctx, cancel := context.WithTimeout(context.Background(), callLimit)
	defer cancel()
	// A resolver of its own, since one would join this lookup to an earlier one.
	addresses, err := (&net.Resolver{}).LookupIP(ctx, "ip4", name)
	if err != nil {
		return fmt.Sprint("lookup failed: ", err)
	}
	request := must(http.NewRequestWithContext(ctx, "GET", "http://"+addresses[0].String(), nil))
	request.Close = true
	reply, err := http.DefaultClient.Do(request)
	if err != nil {
		return fmt.Sprint("call failed: ", err)
	}
	check(reply.Body.Close())
	return reply.Status
}

// runCaller calls five times a second. For each call it adds a line to a file: its start in milliseconds, and its outcome.
func runCaller(name, path string) {
	file := must(os.OpenFile(path, os.O_APPEND|os.O_CREATE|os.O_WRONLY, 0o644))
	for start := range time.Tick(200 * time.Millisecond) {
		go func() { must(fmt.Fprintln(file, start.UnixMilli(), call(name))) }()
	}
}
