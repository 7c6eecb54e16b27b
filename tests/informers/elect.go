package main

import (
	"context"
	"fmt"
	"strconv"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	coordination "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/leaderelection"
	"k8s.io/client-go/tools/leaderelection/resourcelock"
)

// reportingLock prints when each write that has succeeded began and ended, in Unix milliseconds.
type reportingLock struct{ resourcelock.Interface }

func reportWrite(write func() error) error {
	start := time.Now()
	err := write()
	if err == nil {
		fmt.Println("wrote", start.UnixMilli(), time.Now().UnixMilli())
	}
	return err
}

// Get adds the exact time of the renewal to the bytes by which a standby notices one. client-go's have whole seconds,
// which is enough at its usual times, but hides renewals of a short Lease.
func (lock reportingLock) Get(ctx context.Context) (*resourcelock.LeaderElectionRecord, []byte, error) {
	record, raw, err := lock.Interface.Get(ctx)
	if err != nil {
		return nil, nil, err
	}
	return record, fmt.Append(raw, record.RenewTime.UnixMicro()), nil
}

func (lock reportingLock) Create(ctx context.Context, record resourcelock.LeaderElectionRecord) error {
	return reportWrite(func() error { return lock.Interface.Create(ctx, record) })
}

func (lock reportingLock) Update(ctx context.Context, record resourcelock.LeaderElectionRecord) error {
	return reportWrite(func() error { return lock.Interface.Update(ctx, record) })
}

// elect contends for the Lease default/app as a pod would, and again each time that it has lost it.
// With 15 seconds, its times are client-go's usual ones.
func elect(server, token, identity, seconds string) {
	duration := time.Duration(must(strconv.Atoi(seconds))) * time.Second
	for {
		leaderelection.RunOrDie(context.Background(), leaderelection.LeaderElectionConfig{
			Lock: reportingLock{&resourcelock.LeaseLock{
				LeaseMeta:  metav1.ObjectMeta{Namespace: "default", Name: "app"},
				Client:     must(coordination.NewForConfig(&rest.Config{Host: server, BearerToken: token, QPS: -1, Timeout: duration / 3})),
				LockConfig: resourcelock.ResourceLockConfig{Identity: identity},
			}},
			LeaseDuration: duration,
			RenewDeadline: duration * 2 / 3,
			RetryPeriod:   duration * 2 / 15,
			Callbacks: leaderelection.LeaderCallbacks{
				OnStartedLeading: func(context.Context) { fmt.Println("started leading") },
				OnStoppedLeading: func() { fmt.Println("stopped leading") },
			},
		})
	}
}
