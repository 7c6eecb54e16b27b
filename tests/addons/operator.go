package main

import (
	"context"
	"fmt"
	"net/http"
	"sync/atomic"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/klog/v2"
	ctrl "sigs.k8s.io/controller-runtime"
	metrics "sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
)

func newWidget() *unstructured.Unstructured {
	return &unstructured.Unstructured{Object: map[string]any{"apiVersion": "example.test/v1", "kind": "Widget"}}
}

// runOperator reconciles Widgets with the ConfigMap of the same name, and serves the last result over HTTP.
func runOperator(address string, elects bool) {
	ctrl.SetLogger(klog.Background())
	options := ctrl.Options{Metrics: metrics.Options{BindAddress: "0"}, LeaderElection: elects, LeaderElectionID: "lab-operator"}
	// A standby then reads what it will need, while the cloud can still answer.
	options.Controller.EnableWarmup = &elects
	manager := must(ctrl.NewManager(ctrl.GetConfigOrDie(), options))
	var result atomic.Value
	reconciler := func(ctx context.Context, request ctrl.Request) (ctrl.Result, error) {
		widget, settings := newWidget(), &corev1.ConfigMap{}
		if err := manager.GetCache().Get(ctx, request.NamespacedName, widget); err != nil {
			return ctrl.Result{}, err
		}
		if err := manager.GetClient().Get(ctx, request.NamespacedName, settings); err != nil {
			return ctrl.Result{}, err
		}
		result.Store(fmt.Sprint(settings.Data["key"], widget.Object["size"]))
		return ctrl.Result{}, nil
	}
	check(ctrl.NewControllerManagedBy(manager).For(newWidget()).Owns(&corev1.ConfigMap{}).Complete(reconcile.Func(reconciler)))
	report := func(reply http.ResponseWriter, _ *http.Request) { fmt.Fprint(reply, result.Load()) }
	go func() { check(http.ListenAndServe(address, http.HandlerFunc(report))) }()
	check(manager.Start(context.Background()))
}
