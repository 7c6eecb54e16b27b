package main

import (
	"context"
	"fmt"

	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	authentication "k8s.io/client-go/kubernetes/typed/authentication/v1"
	authorization "k8s.io/client-go/kubernetes/typed/authorization/v1"
	typed "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/utils/ptr"
)

// addOn sends, in protobuf, what one kind of add-on must write in order to start, and prints the outcome.
func addOn(server, token, job string, arguments []string) {
	config := &rest.Config{Host: server, BearerToken: token}
	config.ContentType = runtime.ContentTypeProtobuf
	config.AcceptContentTypes = runtime.ContentTypeProtobuf + "," + runtime.ContentTypeJSON
	core := must(typed.NewForConfig(config))
	switch job {
	case "network-status":
		fmt.Print(setNetworkStatus(core.Pods("default"), arguments[0], arguments[1]))
	case "plugin-token":
		fmt.Print(requestToken(core.ServiceAccounts("default"), arguments[0]))
	case "guard":
		fmt.Print(guard(config, arguments[0], arguments[1]))
	}
}

// setNetworkStatus reads a pod and updates its status with one more annotation, as Multus does for each sandbox.
// It returns the annotation as a further read has it.
func setNetworkStatus(pods typed.PodInterface, name, value string) string {
	pod := must(pods.Get(context.Background(), name, metav1.GetOptions{}))
	metav1.SetMetaDataAnnotation(&pod.ObjectMeta, "network-status", value)
	must(pods.UpdateStatus(context.Background(), pod, metav1.UpdateOptions{}))
	return must(pods.Get(context.Background(), name, metav1.GetOptions{})).Annotations["network-status"]
}

// requestToken asks for a day's token that is bound to nothing, as Calico does for its CNI plugin.
func requestToken(accounts typed.ServiceAccountInterface, account string) string {
	request := &authenticationv1.TokenRequest{}
	request.Spec.ExpirationSeconds = ptr.To[int64](24 * 3600)
	return must(accounts.CreateToken(context.Background(), account, request, metav1.CreateOptions{})).Status.Token
}

// guard asks whose a token is and whether that user may get a path, as kube-rbac-proxy does.
func guard(config *rest.Config, token, path string) string {
	who := &authenticationv1.TokenReview{Spec: authenticationv1.TokenReviewSpec{Token: token}}
	tokenReviews := must(authentication.NewForConfig(config)).TokenReviews()
	who = must(tokenReviews.Create(context.Background(), who, metav1.CreateOptions{}))
	if !who.Status.Authenticated {
		return "unknown"
	}
	may := &authorizationv1.SubjectAccessReview{Spec: authorizationv1.SubjectAccessReviewSpec{
		User:                  who.Status.User.Username,
		Groups:                who.Status.User.Groups,
		NonResourceAttributes: &authorizationv1.NonResourceAttributes{Path: path, Verb: "get"},
	}}
	accessReviews := must(authorization.NewForConfig(config)).SubjectAccessReviews()
	may = must(accessReviews.Create(context.Background(), may, metav1.CreateOptions{}))
	return fmt.Sprint(who.Status.User.Username, " ", may.Status.Allowed)
}
