//! Failures as Kubernetes reports them.

use http::{Response, StatusCode, header};
use serde_json::{Value, json};

use super::{Encoding, Malformed, Resource, response, transcode};

/// A failure, which becomes a `Status` object in the client's encoding.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[error("{code}: {message}")]
pub struct Status {
    pub code: StatusCode,
    reason: &'static str,
    message: String,
    details: Option<Box<Value>>,
}

impl Status {
    fn new(code: StatusCode, reason: &'static str, message: impl Into<String>) -> Self {
        Self { code, reason, message: message.into(), details: None }
    }

    fn about(code: StatusCode, reason: &'static str, resource: &Resource, name: &str, what: &str) -> Self {
        let mut details = json!({"name": name, "kind": resource.plural});
        if !resource.group.is_empty() {
            details["group"] = json!(resource.group);
        }
        let message = format!("{} {name:?} {what}", resource.qualified());
        Self { details: Some(details.into()), ..Self::new(code, reason, message) }
    }

    /// A 400.
    pub fn bad_request(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "BadRequest", message)
    }

    /// A 401.
    pub fn unauthorized() -> Self {
        Self::new(StatusCode::UNAUTHORIZED, "Unauthorized", "Unauthorized")
    }

    /// A 403.
    pub fn forbidden(message: impl Into<String>) -> Self {
        Self::new(StatusCode::FORBIDDEN, "Forbidden", message)
    }

    /// A 404 for one object.
    pub fn not_found(resource: &Resource, name: &str) -> Self {
        Self::about(StatusCode::NOT_FOUND, "NotFound", resource, name, "not found")
    }

    /// A 404 for a path that is not served.
    pub fn no_such_path() -> Self {
        Self::new(StatusCode::NOT_FOUND, "NotFound", "the server could not find the requested resource")
    }

    /// A 405.
    pub fn method_not_allowed() -> Self {
        Self::not_offered("the server does not allow this method on the requested resource")
    }

    /// A 405 that says why.
    pub fn not_offered(message: impl Into<String>) -> Self {
        Self::new(StatusCode::METHOD_NOT_ALLOWED, "MethodNotAllowed", message)
    }

    /// A 406.
    pub fn not_acceptable() -> Self {
        Self::new(StatusCode::NOT_ACCEPTABLE, "NotAcceptable", "none of the accepted media types is available")
    }

    /// A 409 for a create.
    pub fn already_exists(resource: &Resource, name: &str) -> Self {
        Self::about(StatusCode::CONFLICT, "AlreadyExists", resource, name, "already exists")
    }

    /// A 409 for an update from an old resourceVersion.
    pub fn conflict(resource: &Resource, name: &str) -> Self {
        let what = "has been modified; apply your changes to the latest version and try again";
        Self::about(StatusCode::CONFLICT, "Conflict", resource, name, what)
    }

    /// A 412, for a request that is meant for an earlier state of its server.
    pub fn outdated(message: impl Into<String>) -> Self {
        Self::new(StatusCode::PRECONDITION_FAILED, "", message)
    }

    /// A 410, upon which an informer lists again.
    pub fn expired(message: impl Into<String>) -> Self {
        Self::new(StatusCode::GONE, "Expired", message)
    }

    /// A 413 for a body of over `limit` bytes.
    pub fn too_large(limit: usize) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, "RequestEntityTooLarge", format!("the body is over {limit} bytes"))
    }

    /// A 422.
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::UNPROCESSABLE_ENTITY, "Invalid", message)
    }

    /// A 429.
    pub fn too_many_requests(message: impl Into<String>) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, "TooManyRequests", message)
    }

    /// As the API server says it. client-go then lists again without a version, where it would repeat
    /// any other failure unchanged.
    pub fn version_too_large(wanted: u64, held: u64) -> Self {
        let message = format!("Timeout: Too large resource version: {wanted}, current: {held}");
        let cause = json!({"reason": "ResourceVersionTooLarge", "message": "Too large resource version"});
        let details = Some(json!({"causes": [cause]}).into());
        Self { details, ..Self::new(StatusCode::GATEWAY_TIMEOUT, "Timeout", message) }
    }

    /// Carries no Retry-After: client-go would retry ten times, and stall kubelet's start.
    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "ServiceUnavailable", message)
    }

    /// A 415. client-go then sends JSON where it sent CBOR.
    pub fn unsupported_media_type(message: impl Into<String>) -> Self {
        Self::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "UnsupportedMediaType", message)
    }

    /// A 503 with the request at the end of its message. Any other is unchanged, since clients read those messages.
    pub fn naming(mut self, request: &str) -> Self {
        if self.code == StatusCode::SERVICE_UNAVAILABLE {
            self.message += &format!(" ({request:.300})");
        }
        self
    }

    /// Without the code.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// The `Status` object's bytes.
    pub fn encode(&self, encoding: Encoding) -> Vec<u8> {
        let mut status = json!({
            "kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Failure",
            "message": self.message, "reason": self.reason, "code": self.code.as_u16(),
        });
        if let Some(details) = &self.details {
            status["details"] = (**details).clone();
        }
        transcode::encode(encoding, &status).unwrap_or_default()
    }

    /// The whole reply. Only a 429 has `Retry-After`.
    pub fn response(&self, encoding: Encoding) -> Response<response::Body> {
        let mut response = response::whole(self.code, encoding.media_type(), self.encode(encoding));
        if self.code == StatusCode::TOO_MANY_REQUESTS {
            response.headers_mut().insert(header::RETRY_AFTER, 1.into());
        }
        response
    }
}

impl From<Malformed> for Status {
    fn from(error: Malformed) -> Self {
        Self::bad_request(error.0)
    }
}
