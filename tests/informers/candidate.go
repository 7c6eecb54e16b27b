package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	coordination "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/leaderelection"
	"k8s.io/client-go/tools/leaderelection/resourcelock"
)

// campaign contends for the hubs' Lease as "go", and prints who leads. SIGTERM releases the Lease.
func campaign(server, certificate, namespace, name string) {
	// The built-in coordinator shows a node's certificate, which names no host.
	tls := rest.TLSClientConfig{Insecure: true, CertFile: certificate, KeyFile: certificate}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, os.Interrupt)
	defer stop()
	leaderelection.RunOrDie(ctx, leaderelection.LeaderElectionConfig{
		Lock: &resourcelock.LeaseLock{
			LeaseMeta:  metav1.ObjectMeta{Namespace: namespace, Name: name},
			Client:     must(coordination.NewForConfig(&rest.Config{Host: server, TLSClientConfig: tls})),
			LockConfig: resourcelock.ResourceLockConfig{Identity: "go"},
		},
		LeaseDuration:   6 * time.Second,
		RenewDeadline:   5 * time.Second,
		RetryPeriod:     250 * time.Millisecond,
		ReleaseOnCancel: true,
		Callbacks: leaderelection.LeaderCallbacks{
			OnStartedLeading: func(context.Context) { fmt.Println("leading") },
			OnStoppedLeading: func() {},
			OnNewLeader:      func(identity string) { fmt.Println("leader is", identity) },
		},
	})
}
