// Command workload is the benchmark's client-go side. Its arguments are a job, a server, and a file
// with a client certificate and its key, which is unused for an http:// server.
package main

import (
	"bufio"
	"context"
	"fmt"
	"log"
	"math/rand"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	nodev1 "k8s.io/api/node/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/utils/ptr"
)

const podsPerNode = 30

var ctx = context.Background()

func must[T any](value T, err error) T {
	if err != nil && !errors.IsAlreadyExists(err) {
		log.Fatal(err)
	}
	return value
}

func connect(server, certificate, agent string) *kubernetes.Clientset {
	config := &rest.Config{Host: server, QPS: -1, UserAgent: agent + "/v1.34.3"}
	config.ContentType = runtime.ContentTypeProtobuf
	if strings.HasPrefix(server, "https://") {
		config.TLSClientConfig = rest.TLSClientConfig{Insecure: true, CertFile: certificate, KeyFile: certificate}
	}
	return must(kubernetes.NewForConfig(config))
}

func inParallel(count, workers int, work func(int)) {
	var group sync.WaitGroup
	for worker := range workers {
		group.Add(1)
		go func() {
			defer group.Done()
			for index := worker; index < count; index += workers {
				work(index)
			}
		}()
	}
	group.Wait()
}

func named(name string) metav1.ObjectMeta { return metav1.ObjectMeta{Name: name} }

func slice(index int) *discoveryv1.EndpointSlice { return sliceOf(fmt.Sprint("service-", index), 10) }

// sliceOf has new endpoints each time.
func sliceOf(name string, endpoints int) *discoveryv1.EndpointSlice {
	made := &discoveryv1.EndpointSlice{
		ObjectMeta:  metav1.ObjectMeta{Name: name, Labels: map[string]string{discoveryv1.LabelServiceName: name}},
		AddressType: discoveryv1.AddressTypeIPv4,
		Ports:       []discoveryv1.EndpointPort{{Name: ptr.To("http"), Port: ptr.To[int32](8080)}},
	}
	for range endpoints {
		pod := fmt.Sprintf("%s-%010x-%05x", name, rand.Int63n(1<<40), rand.Intn(1<<20))
		made.Endpoints = append(made.Endpoints, discoveryv1.Endpoint{
			Addresses:  []string{fmt.Sprintf("10.%d.%d.%d", 128+rand.Intn(64), rand.Intn(256), 1+rand.Intn(254))},
			Conditions: discoveryv1.EndpointConditions{Ready: ptr.To(true), Serving: ptr.To(true), Terminating: ptr.To(false)},
			NodeName:   ptr.To(fmt.Sprint("edge-node-", rand.Intn(1000))),
			Zone:       ptr.To(fmt.Sprint("site-", rand.Intn(100))),
			TargetRef:  &corev1.ObjectReference{Kind: "Pod", Namespace: "default", Name: pod, UID: types.UID(uuid.NewUUID())},
		})
	}
	return made
}

func populate(client *kubernetes.Clientset, from, to int, nodes []string) {
	core := client.CoreV1()
	inParallel(to-from, 16, func(offset int) {
		made := slice(from + offset)
		spec := corev1.ServiceSpec{Selector: map[string]string{"app": made.Name}, Ports: []corev1.ServicePort{{Name: "http", Port: 80}}}
		spec.ClusterIP = fmt.Sprintf("10.96.%d.%d", 1+(from+offset)/250, 1+(from+offset)%250)
		must(core.Services("default").Create(ctx, &corev1.Service{ObjectMeta: named(made.Name), Spec: spec}, metav1.CreateOptions{}))
		must(client.DiscoveryV1().EndpointSlices("default").Create(ctx, made, metav1.CreateOptions{}))
	})
	inParallel(len(nodes)*podsPerNode, 8, func(index int) {
		node := nodes[index/podsPerNode]
		name, data := fmt.Sprint(node, "-", index%podsPerNode), ""
		for len(data) < 1000 {
			data += string(uuid.NewUUID())
		}
		values := map[string]string{"key": data}
		must(core.ConfigMaps("default").Create(ctx, &corev1.ConfigMap{ObjectMeta: named(name), Data: values}, metav1.CreateOptions{}))
		must(core.Secrets("default").Create(ctx, &corev1.Secret{ObjectMeta: named(name), StringData: values}, metav1.CreateOptions{}))
		reference := corev1.LocalObjectReference{Name: name}
		sources := []corev1.EnvFromSource{
			{ConfigMapRef: &corev1.ConfigMapEnvSource{LocalObjectReference: reference}},
			{SecretRef: &corev1.SecretEnvSource{LocalObjectReference: reference}},
		}
		spec := corev1.PodSpec{NodeName: node, Containers: []corev1.Container{{Name: "main", Image: "none", EnvFrom: sources}}}
		must(core.Pods("default").Create(ctx, &corev1.Pod{ObjectMeta: named(name), Spec: spec}, metav1.CreateOptions{}))
	})
}

func change(client *kubernetes.Clientset, services int) string {
	changed := must(client.DiscoveryV1().EndpointSlices("default").Update(ctx, slice(rand.Intn(services)), metav1.UpdateOptions{}))
	return changed.ResourceVersion
}

// replace makes a slice of 100 endpoints unless it exists, and gives one of them to a new pod so many times.
func replace(client *kubernetes.Clientset, name string, times int) {
	all := client.DiscoveryV1().EndpointSlices("default")
	must(all.Create(ctx, sliceOf(name, 100), metav1.CreateOptions{}))
	held := must(all.Get(ctx, name, metav1.GetOptions{}))
	for range times {
		// So that no two changes share a packet.
		time.Sleep(20 * time.Millisecond)
		held.Endpoints[rand.Intn(len(held.Endpoints))] = sliceOf(name, 1).Endpoints[0]
		metav1.SetMetaDataAnnotation(&held.ObjectMeta, corev1.EndpointsLastChangeTriggerTime, time.Now().UTC().Format(time.RFC3339))
		held = must(all.Update(ctx, held, metav1.UpdateOptions{}))
	}
}

// node runs the informers of kube-proxy, CoreDNS and perhaps kubelet, and renews the Lease. It prints a line
// when they have synced. For each line that it reads it prints how many slices they hold, and their version.
func node(server, certificate, name string, withKubelet bool) {
	var all, ofSlices []cache.SharedIndexInformer
	inform := func(client rest.Interface, resource, namespace string, selector fields.Set, example runtime.Object) {
		source := cache.NewListWatchFromClient(client, resource, namespace, selector.AsSelector())
		all = append(all, cache.NewSharedIndexInformer(source, example, 0, nil))
		go all[len(all)-1].RunWithContext(ctx)
	}
	kubelet := connect(server, certificate, "kubelet")
	core := kubelet.CoreV1().RESTClient()
	if withKubelet {
		inform(core, "nodes", "", fields.Set{"metadata.name": name}, &corev1.Node{})
		inform(core, "pods", "", fields.Set{"spec.nodeName": name}, &corev1.Pod{})
		inform(core, "services", "", nil, &corev1.Service{})
		inform(kubelet.StorageV1().RESTClient(), "csidrivers", "", nil, &storagev1.CSIDriver{})
		inform(kubelet.NodeV1().RESTClient(), "runtimeclasses", "", nil, &nodev1.RuntimeClass{})
		for index := range podsPerNode {
			own := fields.Set{"metadata.name": fmt.Sprint(name, "-", index)}
			inform(core, "configmaps", "default", own, &corev1.ConfigMap{})
			inform(core, "secrets", "default", own, &corev1.Secret{})
		}
	}
	for _, agent := range []string{"kube-proxy", "coredns"} {
		client := connect(server, certificate, agent)
		inform(client.CoreV1().RESTClient(), "services", "", nil, &corev1.Service{})
		inform(client.DiscoveryV1().RESTClient(), "endpointslices", "", nil, &discoveryv1.EndpointSlice{})
		ofSlices = append(ofSlices, all[len(all)-1])
	}
	go heartbeat(kubelet, name)
	for slices.ContainsFunc(all, func(informer cache.SharedIndexInformer) bool { return !informer.HasSynced() }) {
		time.Sleep(5 * time.Millisecond)
	}
	fmt.Println("synced")
	for input := bufio.NewScanner(os.Stdin); input.Scan(); {
		version := func(index int) int { return number(ofSlices[index].LastSyncResourceVersion()) }
		fmt.Println(len(ofSlices[0].GetStore().ListKeys()), min(version(0), version(1)))
	}
}

func heartbeat(kubelet *kubernetes.Clientset, name string) {
	leases := kubelet.CoordinationV1().Leases("kube-node-lease")
	lease, err := leases.Get(ctx, name, metav1.GetOptions{})
	for ; ; time.Sleep(10 * time.Second) {
		if err != nil {
			lease, err = leases.Get(ctx, name, metav1.GetOptions{})
		}
		if errors.IsNotFound(err) {
			lease, err = leases.Create(ctx, &coordinationv1.Lease{ObjectMeta: named(name)}, metav1.CreateOptions{})
		}
		if err == nil {
			lease.Spec.HolderIdentity, lease.Spec.RenewTime = &name, ptr.To(metav1.NowMicro())
			lease, err = leases.Update(ctx, lease, metav1.UpdateOptions{})
		}
	}
}

// delay prints the median and the 99th percentile of how much later than a direct watch the hub's
// gives each event, in milliseconds.
func delay(direct, hub *kubernetes.Clientset, services int) {
	const events = 1000
	from := metav1.ListOptions{ResourceVersion: change(direct, services)}
	time.Sleep(time.Second)
	arrivals := func(client *kubernetes.Clientset) chan time.Time {
		times, watch := make(chan time.Time, events), must(client.DiscoveryV1().EndpointSlices("").Watch(ctx, from))
		go func() {
			for range watch.ResultChan() {
				times <- time.Now()
			}
		}()
		return times
	}
	first, second := arrivals(direct), arrivals(hub)
	var delays []float64
	for range events {
		time.Sleep(10 * time.Millisecond)
		change(direct, services)
		delays = append(delays, (<-second).Sub(<-first).Seconds()*1000)
	}
	slices.Sort(delays)
	fmt.Println(delays[events/2], delays[events*99/100])
}

func number(text string) int { return must(strconv.Atoi(text)) }

func main() {
	job, server, certificate, rest := os.Args[1], os.Args[2], os.Args[3], os.Args[4:]
	client := connect(server, certificate, "kube-proxy")
	switch job {
	case "populate":
		populate(client, number(rest[0]), number(rest[1]), rest[2:])
	case "change":
		inParallel(number(rest[1])-1, 4, func(int) { change(client, number(rest[0])) })
		fmt.Println(change(client, number(rest[0])))
	case "list":
		for range number(rest[0]) {
			must(client.DiscoveryV1().RESTClient().Get().Resource("endpointslices").Param("resourceVersion", "0").DoRaw(ctx))
		}
	case "delay":
		delay(client, connect(rest[1], certificate, "kube-proxy"), number(rest[0]))
	case "replace":
		replace(client, rest[0], number(rest[1]))
	case "node", "proxies":
		node(server, certificate, rest[0], job == "node")
	default:
		log.Fatal("no such job: ", job)
	}
}
