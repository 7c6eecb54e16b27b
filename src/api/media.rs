//! Content negotiation: which encodings and shapes a client takes.

use http::{HeaderMap, header, request::Parts};
use serde::{Deserialize, Serialize};

use super::Form;

const JSON: &str = "application/json";
const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";

/// How objects are written on the wire.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Encoding {
    Json,
    Protobuf,
}

impl Encoding {
    /// As the names of stored collections have it.
    pub fn stored_name(self) -> &'static str {
        match self {
            Self::Json => "Json",
            Self::Protobuf => "Protobuf",
        }
    }

    /// The `Content-Type` of an object or a list.
    pub fn media_type(self) -> &'static str {
        match self {
            Self::Json => JSON,
            Self::Protobuf => PROTOBUF,
        }
    }

    /// The `Content-Type` of a watch.
    pub fn watch_media_type(self) -> &'static str {
        match self {
            Self::Json => JSON,
            Self::Protobuf => "application/vnd.kubernetes.protobuf;stream=watch",
        }
    }

    /// Parameters such as `stream=watch` are ignored.
    pub fn from_media_type(media_type: &str) -> Option<Self> {
        match media_type.split(';').next()?.trim() {
            JSON => Some(Self::Json),
            PROTOBUF => Some(Self::Protobuf),
            _ => None,
        }
    }

    /// The encoding of a message's body. Without a Content-Type the API server assumes JSON.
    pub fn of(headers: &HeaderMap) -> Option<Self> {
        headers.get(header::CONTENT_TYPE).map_or(Some(Self::Json), |value| Self::from_media_type(value.to_str().ok()?))
    }
}

/// How much of each object a reply holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Shape {
    Whole,
    Metadata,
}

impl Shape {
    /// As the names of stored collections have it.
    pub fn stored_name(self) -> &'static str {
        match self {
            Self::Whole => "Whole",
            Self::Metadata => "Metadata",
        }
    }

    /// The Accept header that asks for this shape, with JSON for kinds that have no protobuf form.
    pub fn accept(self, encoding: Encoding, list: bool) -> String {
        let parameters = match (self, list) {
            (Self::Whole, _) => "",
            (Self::Metadata, true) => ";as=PartialObjectMetadataList;g=meta.k8s.io;v=v1",
            (Self::Metadata, false) => ";as=PartialObjectMetadata;g=meta.k8s.io;v=v1",
        };
        match encoding {
            Encoding::Json => format!("{JSON}{parameters}"),
            Encoding::Protobuf => format!("{PROTOBUF}{parameters},{JSON}{parameters}"),
        }
    }
}

/// A parsed Accept header, best first. A `None` is a form that only the API server can meet.
#[derive(Debug, Clone)]
pub struct Accept(Vec<Option<Form>>);

impl Accept {
    /// From the request's `Accept` header and its `includeObject` parameter.
    pub fn of(request: &Parts) -> Self {
        let mut accept =
            Self::parse(request.headers.get(header::ACCEPT).and_then(|value| value.to_str().ok()).unwrap_or_default());
        let mut query = request.uri.query().unwrap_or_default().split('&');
        let table = match query.find_map(|pair| pair.strip_prefix("includeObject=")) {
            None | Some("" | "Metadata") => return accept,
            Some("Object") => Some(Form::Table(Some(Shape::Whole))),
            Some("None") => Some(Form::Table(None)),
            Some(_) => None,
        };
        accept.0.iter_mut().filter(|form| matches!(form, Some(Form::Table(_)))).for_each(|form| *form = table);
        accept
    }

    /// From the header's text. An empty one means JSON.
    pub fn parse(header: &str) -> Self {
        let header = if header.trim().is_empty() { JSON } else { header };
        let mut clauses: Vec<_> = header.split(',').map(Clause::parse).collect();
        clauses.sort_by(|a, b| b.quality.total_cmp(&a.quality).then(a.wildcard.cmp(&b.wildcard)));
        Self(clauses.into_iter().map(|clause| clause.form).collect())
    }

    /// The client's first choice, if the hub can hold that form as objects.
    pub fn preferred(&self) -> Option<(Encoding, Shape)> {
        match (*self.0.first()?)? {
            Form::Objects(encoding, shape) => Some((encoding, shape)),
            Form::Table(_) => None,
        }
    }

    /// Those that the hub knows, in the client's order of preference.
    pub fn forms(&self) -> impl Iterator<Item = Form> {
        self.0.iter().flatten().copied()
    }

    /// Whether the client takes objects in this encoding and shape.
    pub fn allows(&self, encoding: Encoding, shape: Shape) -> bool {
        self.forms().any(|form| form == Form::Objects(encoding, shape))
    }

    /// The encodings in which the client takes whole objects, the preferred one first.
    pub fn whole_encodings(&self) -> impl Iterator<Item = Encoding> {
        self.forms().filter(|form| matches!(form, Form::Objects(_, Shape::Whole))).map(Form::encoding)
    }

    /// The encoding in which to send the client an error.
    pub fn status_encoding(&self) -> Encoding {
        self.whole_encodings().next().unwrap_or(Encoding::Json)
    }
}

struct Clause {
    form: Option<Form>,
    quality: f32,
    wildcard: bool,
}

impl Clause {
    fn parse(text: &str) -> Self {
        let media_type = text.split(';').next().unwrap_or_default().trim();
        let parameter = |name| {
            let mut pairs = text.split(';').skip(1).filter_map(|pair| pair.split_once('='));
            pairs.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim())
        };
        let wildcard = matches!(media_type, "*/*" | "application/*");
        let encoding = if wildcard { Some(Encoding::Json) } else { Encoding::from_media_type(media_type) };
        let form = encoding.and_then(|encoding| match (parameter("as"), parameter("g"), parameter("v")) {
            (None, None, None) => Some(Form::Objects(encoding, Shape::Whole)),
            (Some("PartialObjectMetadata" | "PartialObjectMetadataList"), Some("meta.k8s.io"), Some("v1")) => {
                Some(Form::Objects(encoding, Shape::Metadata))
            }
            (Some("Table"), Some("meta.k8s.io"), Some("v1")) if encoding == Encoding::Json => {
                Some(Form::Table(Some(Shape::Metadata)))
            }
            _ => None,
        });
        Self { form, quality: parameter("q").and_then(|quality| quality.parse().ok()).unwrap_or(1.0), wildcard }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn real_clients_are_understood() {
        for header in
            ["application/vnd.kubernetes.protobuf,application/json", "application/vnd.kubernetes.protobuf, */*"]
        {
            let accept = Accept::parse(header);
            assert_eq!(accept.preferred(), Some((Encoding::Protobuf, Shape::Whole)));
            assert!(accept.allows(Encoding::Json, Shape::Whole));
        }
        let kubectl = Accept::parse("application/json;as=Table;v=v1;g=meta.k8s.io,application/json");
        assert_eq!(kubectl.preferred(), None);
        assert!(kubectl.allows(Encoding::Json, Shape::Whole));
        let metadata = Accept::parse(&Shape::Metadata.accept(Encoding::Protobuf, true));
        assert_eq!(metadata.preferred(), Some((Encoding::Protobuf, Shape::Metadata)));
        assert_eq!(Accept::parse("").preferred(), Some((Encoding::Json, Shape::Whole)));
        assert_eq!(Accept::parse("application/yaml").preferred(), None);
    }

    #[test]
    fn quality_then_specificity_decide() {
        let best = |header| Accept::parse(header).status_encoding();
        assert_eq!(best("application/vnd.kubernetes.protobuf;q=0.5,application/json"), Encoding::Json);
        assert_eq!(best("*/*,application/vnd.kubernetes.protobuf"), Encoding::Protobuf);
    }
}
